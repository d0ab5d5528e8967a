import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.data.own_files import write_images
from workbench import InputError, WorkbenchWarning
from workbench.data import ImageFolder
from workbench.data._image_file import read_image

pytestmark = pytest.mark.usefixtures("cache")


def folder(root, **options):
    return ImageFolder(root, **{"size": 4, "mean": [0], "deviation": [1], **options})


def seen(batch):
    """The (class, number) of each image, by its colour."""
    red, green, _ = (255 * batch[0][:, :, 0, 0]).round().long().T
    assert torch.equal(red, 255 * batch[1])
    return sorted(zip(batch[1].tolist(), green.tolist(), strict=True))


def held(source, split):
    return seen(next(source.batches(split, 99)))


def test_each_image_is_in_one_split_and_strays_change_nothing():
    source = folder(write_images("pets"))
    parts = seen(source.training_batch(0, 16, 0)) + held(source, "eval") + held(source, "test")
    assert sorted(parts) == [(label, number) for label in (0, 1) for number in range(10)]
    assert source.sizes == {"in_features": 48, "channels": 3, "classes": 2}
    shutil.copytree("pets", "messy")
    strays = ("cat/Thumbs.db", "cat/._1.png", "README.txt", "cover.png", "__MACOSX/cat/1.png")
    for name in (*strays, "dog/.ipynb_checkpoints/1.png", "about/licence.txt"):
        Path("messy", name).parent.mkdir(parents=True, exist_ok=True)
        Path("messy", name).write_text("not an image")
    Path("messy/dog/3.png").rename("messy/dog/3.PNG")
    expected = source.training_batch(0, 16, 0)
    torch.testing.assert_close(folder("messy").training_batch(0, 16, 0), expected)


def test_folders_for_the_splits_share_the_training_labels():
    write_images("pets/Train")
    write_images("pets/valid", 1, first=50)
    shutil.rmtree("pets/valid/cat")
    source = folder("pets")
    assert held(source, "eval") == [(1, 50)]
    assert len({*held(source, "test"), *seen(source.training_batch(0, 18, 0))}) == 20
    Path("pets/valid/dog").rename("pets/valid/fox")
    with pytest.raises(InputError, match="class 'fox' of .* has no training images"):
        folder("pets")


@pytest.mark.parametrize(
    "names",
    [("training_set", "test_set"), ("segTrain", "holdout"), ("val", "test"), ("TRAINSET", "b")],
)
def test_splits_are_never_taken_for_classes(names):
    for name in names:
        write_images(f"pets/{name}", 2)
    with pytest.raises(InputError, match=f"look like splits.*{names[0]}.*ROOT/train/CLASS"):
        folder("pets")


def test_splits_with_no_classes_are_not_classes_either():
    write_images("pets")
    Path("pets/cat").rename("pets/train")
    Path("pets/dog").rename("pets/test1")
    with pytest.raises(InputError, match="look like splits"):
        folder("pets")


def test_a_level_above_the_classes_is_pointed_out():
    for name in ("2023", "2024"):
        write_images(f"pets/{name}", 2)
    with pytest.warns(WorkbenchWarning, match="such as 2023. Each holds cat, dog"):
        folder("pets")


@pytest.mark.parametrize(
    ("place", "suffix", "message"),
    [
        ("val_set/cat", "png", "2 files, such as pets/val_set/cat/0.png: .* val and test beside"),
        ("test", "png", "2 files, such as pets/test/0.png: not in a class"),
        ("train", "png", "2 files, such as pets/train/0.png: not in a class"),
        ("train/fox", "tga", "2 files, such as pets/train/fox/0.tga: an image must end in .png"),
        ("train/cat", "tga", "2 files, such as pets/train/cat/0.tga"),
    ],
)
def test_what_is_left_out_is_announced(place, suffix, message):
    write_images("pets/train")
    expected = held(folder("pets"), "test")
    Path("pets", place).mkdir(parents=True, exist_ok=True)
    for number in range(2):
        Image.new("RGB", (4, 4)).save(f"pets/{place}/{number}.{suffix}")
    with pytest.warns(WorkbenchWarning, match=message):
        assert held(folder("pets"), "test") == expected


@pytest.mark.parametrize(("link", "target"), [("cat/x", "."), ("cat/x", ".."), ("x", ".")])
def test_a_loop_of_links_is_refused(link, target):
    Path(write_images("pets"), link).symlink_to(target)
    with pytest.raises(InputError, match=f"pets/{link} is a link back"):
        folder("pets")


def test_links_are_followed_and_a_repeat_is_announced():
    Path("pets").mkdir()
    Path("pets/train").symlink_to(Path(write_images("elsewhere")).absolute())
    assert folder("pets").classes == ["cat", "dog"]
    Path("pets/test").symlink_to("train")
    with pytest.warns(WorkbenchWarning, match="are the same file. Such files, 20 in all"):
        folder("pets")


def test_a_class_may_be_called_train():
    Path(write_images("things"), "dog").rename("things/train")
    assert folder("things").classes == ["cat", "train"]


@pytest.mark.parametrize("kept", [0, 50])
def test_a_damaged_image_is_named_before_training(kept):
    folder(write_images("pets"))
    path = Path("pets/dog/7.png")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"(?s)image pets/dog/7.png: .*1 of 20 images"):
        folder("pets")


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "shown"),
    [
        ("L", 9, "bmp", (9, 9, 9)),
        ("I;16", 257 * 100, "png", (100, 100, 100)),
        ("RGBA", (1, 2, 3, 0), "png", (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "tif", (255, 0, 0)),
    ],
)
def test_any_mode_is_read_as_it_is_shown(mode, colour, suffix, shown):
    Image.new(mode, (2, 2), colour).save(f"a.{suffix}")
    assert read_image(Path(f"a.{suffix}")).getpixel((0, 0)) == shown


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6  # turned by a quarter
    Image.new("RGB", (4, 2)).save("a.jpg", exif=exif)
    assert read_image(Path("a.jpg")).size == (2, 4)


def test_only_training_images_are_augmented():
    ramp = np.tile(np.arange(0, 240, 30, dtype=np.uint8), (8, 1))
    for path in Path(write_images("pets")).rglob("*.png"):
        Image.fromarray(ramp).save(path)
    source = folder("pets", size=8, channels=1, augment=True, mean=[0.5], deviation=[0.25])
    expected = (torch.from_numpy(ramp) / 255 - 0.5) / 0.25
    torch.testing.assert_close(next(source.batches("eval", 2))[0], expected.expand(2, 1, 8, 8))
    rows = source.training_batch(0, 16, 0)[0][:, 0, 0]
    assert set((rows[:, 0] < rows[:, -1]).tolist()) == {True, False}
    assert len(rows.unique(dim=0)) > 2


@pytest.mark.parametrize(
    ("root", "options", "message"),
    [
        ("none", {}, "none is not a folder"),
        ("pets/cat", {}, "has no folders of images"),
        (".", {}, "images of one class, 'pets'"),
        ("pets", {"channels": 2}, "unknown channels '2'"),
        ("pets", {"deviation": [0]}, "deviation must be above 0"),
    ],
)
def test_what_is_refused(root, options, message):
    write_images("pets")
    with pytest.raises(InputError, match=message):
        folder(root, **options)
