import functools
import hashlib
import os
import pickle
import tarfile
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch

import workbench as wb
from tests.servers import serving
from workbench.data import CIFAR10, _cifar10

NAMES = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
PIXELS = np.random.default_rng(0).integers(256, size=(6, 4, 3, 32, 32), dtype=np.uint8)
LABELS = np.arange(24).reshape(6, 4) % 10


def python2_pickle(pixels, labels):
    """The opcodes of the authors' files, which Python 2 wrote: its strings are bytes."""

    def text(value):
        return b"T" + len(value).to_bytes(4, "little") + value

    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K%cM\x00\x0c"
        b"\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xff"
        b"K\x00tb\x89%btb"
    ) % (len(pixels), text(pixels.tobytes()))
    numbers = b"](" + b"".join(b"K%c" % label for label in labels.tolist()) + b"e"
    return b"\x80\x02}(" + text(b"data") + array + text(b"labels") + numbers + b"u."


def write(root, kind="bin"):
    folder = Path(root, f"cifar-10-batches-{kind}")
    folder.mkdir(parents=True)
    for name, pixels, labels in zip(NAMES, PIXELS, LABELS, strict=True):
        if kind == "bin":
            records = (bytes([n]) + p.tobytes() for n, p in zip(labels, pixels, strict=True))
            (folder / f"{name}.bin").write_bytes(b"".join(records))
        else:
            (folder / name).write_bytes(python2_pickle(pixels, labels))
    return folder


def packed(folder, name="cifar-10-binary.tar.gz"):
    Path("packed").mkdir()
    with tarfile.open(Path("packed", name), "w:gz") as archive:
        archive.add(folder, folder.name)
    return Path("packed", name)


def restored(images):
    mean, deviation = torch.tensor([[125.3, 123.0, 113.9], [63.0, 62.1, 66.7]])[..., None, None]
    return (images * deviation + mean).round().numpy()


@pytest.mark.parametrize(
    "root",
    [
        lambda: write("data"),
        lambda: write("data").parent,
        lambda: write("data", "py").parent,
        lambda: packed(write("data")),
        lambda: packed(write("data", "py"), "cifar-10-python.tar.gz").parent,
    ],
)
def test_every_form_gives_the_same_splits(root):
    data = CIFAR10(root())
    assert data.sizes == {"in_features": 3072, "channels": 3, "classes": 10}
    for split, place in (("eval", np.s_[4, 2:]), ("test", np.s_[5])):
        images, labels = next(data.batches(split, 99))
        assert np.array_equal(restored(images), PIXELS[place])
        assert labels.tolist() == LABELS[place].tolist()


def test_an_augmented_image_is_a_shifted_and_perhaps_mirrored_one():
    root = write("data")
    plain, labels = CIFAR10(root, augment=False).training_batch(3, 16, seed=1)
    (images, same), (again, _) = (CIFAR10(root).training_batch(3, 16, seed=1) for _ in range(2))
    assert torch.equal(images, again) and torch.equal(labels, same)
    moves = set()
    for image, padded in zip(images, torch.nn.functional.pad(plain, [4] * 4), strict=True):
        (move,) = (
            (top, left, flips)
            for top in range(9)
            for left in range(9)
            for flips in ((), (2,))
            if torch.equal(image, padded[:, top : top + 32, left : left + 32].flip(flips))
        )
        moves.add(move)
    assert len(moves) > 10 and len({flips for *_, flips in moves}) == 2


class Command:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize(
    ("kind", "damage", "message"),
    [
        ("bin", Path.unlink, "has no test_batch"),
        ("bin", lambda path: path.write_bytes(path.read_bytes()[:-1]), "not whole records"),
        ("bin", lambda path: path.write_bytes(b""), "0 labels"),
        ("bin", lambda path: path.write_bytes(b"\x0c" * 3073), "holds label 12"),
        ("py", lambda path: path.write_bytes(path.read_bytes()[:99]), "test_batch is damaged"),
        ("py", lambda path: path.write_bytes(pickle.dumps(Command())), "asks for posix.mkdir"),
    ],
)
def test_damage_is_named(kind, damage, message):
    damage(next(write("data", kind).glob("test_batch*")))
    with pytest.raises(wb.InputError, match=message):
        CIFAR10("data")
    assert not Path("made").exists()


def test_a_cut_archive_and_a_missing_folder():
    archive = packed(write("data"))
    archive.write_bytes(archive.read_bytes()[:9000])
    for root, message in ((archive, "cannot read CIFAR-10"), ("nowhere", "does not exist")):
        with pytest.raises(wb.InputError, match=message):
            CIFAR10(root)


def test_it_downloads_once(monkeypatch, capsys):
    archive = packed(write("data"))
    monkeypatch.setenv("WORKBENCH_CACHE", "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(_cifar10, "MD5", hashlib.md5(archive.read_bytes()).hexdigest())
    with serving(functools.partial(SimpleHTTPRequestHandler, directory=archive.parent)) as url:
        monkeypatch.setattr(_cifar10, "URL", f"{url}/{archive.name}")
        assert len(next(CIFAR10().batches("test", 99))[1]) == 4
        CIFAR10()
    assert capsys.readouterr().err.count("downloading") == 1
