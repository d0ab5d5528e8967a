"""Which images of a folder are of which class and split, and which files are left out."""

from pathlib import Path

from workbench._errors import InputError, say, warn
from workbench.data._image_file import SUFFIXES
from workbench.data._listing import counted, entries, files_in, warn_of_repeats
from workbench.data._splits import SPELLINGS, hinted_split

_NOTES = (".txt", ".md", ".csv", ".json", ".xml", ".yaml", ".html")  # nobody's images
_MOST_SPLITS = 4  # among more folders than this, `test_tube` is a class
_LAYOUT = (
    "Expected ROOT/CLASS/NAME.png, or ROOT/train/CLASS/NAME.png with val and test beside train."
)

_Classes = dict[str, list[Path]]


def labelled_images(root: Path) -> tuple[list[str], dict[str, list[tuple[Path, int]]]]:
    """The classes, and each split's files with their labels."""
    if not root.is_dir():
        raise InputError(f"root {root} is not a folder.")
    files = [path for path in files_in(root) if path.suffix.lower() not in _NOTES]
    images = [path for path in files if path.suffix.lower() in SUFFIXES]
    folders = _split_folders(root, images)
    found = {split: own for split in folders if (own := _classes(folders[split], images))}
    if "train" not in found:
        raise InputError(
            f"{root} has no folders of images that end in {', '.join(SUFFIXES)}. {_LAYOUT}"
        )
    _check_classes(folders["train"], found["train"])
    labels = {name: label for label, name in enumerate(found["train"])}
    for split, classes in found.items():
        if odd := [name for name in classes if name not in labels]:
            raise InputError(
                f"class {odd[0]!r} of {classes[odd[0]][0]} has no training images. If the images "
                f"of {folders[split]} have no labels, move that folder out of {root}."
            )
    used = [path for classes in found.values() for paths in classes.values() for path in paths]
    _announce(root, sorted(set(files) - set(used)))
    for split in folders.keys() - found.keys():
        say(f"{folders[split]} has no folders of classes: training images are held out for it")
    warn_of_repeats(used)
    return list(labels), {
        split: [(path, labels[name]) for name, paths in classes.items() for path in paths]
        for split, classes in found.items()
    }


def _split_folders(root: Path, images: list[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for folder in filter(Path.is_dir, entries(root)):
        for split, spellings in SPELLINGS.items():
            if folder.name.lower() in spellings and found.setdefault(split, folder) != folder:
                raise InputError(f"{root} has both {found[split].name} and {folder.name}.")
    # A train may be a class too, and then holds images and no classes.
    return found if "train" in found and _classes(found["train"], images) else {"train": root}


def _classes(folder: Path, images: list[Path]) -> _Classes:
    """The images in each of a folder's folders, at any depth."""
    found: _Classes = {}
    depth = len(folder.parts)
    for path in images:
        if path.parts[:depth] == folder.parts and len(path.parts) > depth + 1:
            found.setdefault(path.parts[depth], []).append(path)
    return found


def _check_classes(folder: Path, classes: _Classes) -> None:
    """That they are not splits, or some other level of folders above the real classes."""
    names = ", ".join(classes)
    if len(classes) < 2:
        raise InputError(
            f"{folder} has images of one class, {names!r}. Give the folder that holds a folder for "
            f"each class, whose images end in {', '.join(SUFFIXES)}."
        )
    inner = {name: tuple(_classes(folder / name, paths)) for name, paths in classes.items()}
    hinted = list(filter(hinted_split, classes)) if len(classes) <= _MOST_SPLITS else []
    if len(hinted) > 1 or any(len(inner[name]) > 1 for name in hinted):
        raise InputError(
            f"the folders of {folder} look like splits, and not like classes: {names}. {_LAYOUT} "
            "Rename them, or give a folder of links with those names."
        )
    first, *others = inner.values()
    if len(first) > 1 and all(own == first for own in others):
        warn(
            f"the classes are the folders of {folder}, such as {next(iter(classes))}. Each holds "
            f"{', '.join(first[:_MOST_SPLITS])}, which count as neither classes nor splits. "
            + _LAYOUT
        )


def _announce(root: Path, left: list[Path]) -> None:
    """left: the files that are not used."""
    if loose := {path for path in left if path.parent == root and path.exists()}:
        say(f"left out {counted(sorted(loose))}: not in the folder of a class")
    inside = [path for path in left if path not in loose]
    if astray := [path for path in inside if path.suffix.lower() in SUFFIXES]:
        warn(f"left out {counted(astray)}: not in a class of a split. {_LAYOUT}")
    if odd := [path for path in inside if path.suffix.lower() not in SUFFIXES]:
        warn(f"left out {counted(odd)}: an image must end in {', '.join(SUFFIXES)}.")
