"""Lists a user's folder without what editors, archivers and file managers leave in it."""

import collections
import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from workbench._errors import InputError, warn

_STRAY = (".", "~$", "__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


def entries(folder: Path) -> list[Path]:
    """In the same order on every file system."""
    try:
        found = [path for path in folder.iterdir() if not path.name.startswith(_STRAY)]
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}.") from None
    return sorted(found, key=lambda path: unicodedata.normalize("NFC", path.name))


def files_in(folder: Path) -> list[Path]:
    """At any depth, and through links."""
    found = []
    for path in entries(folder):
        if path.is_dir():
            _require_no_loop(path)
            found += files_in(path)
        else:
            found.append(path)
    return found


def _require_no_loop(folder: Path) -> None:
    if folder.is_symlink():
        target, way = folder.resolve(), Path(os.path.normpath(folder.absolute()))
        if any(above.resolve().is_relative_to(target) for above in way.parents):
            raise InputError(
                f"{folder} is a link back to {target}, whose files would be read again and again. "
                "Remove the link."
            )


def counted(files: Sequence[Path]) -> str:
    return str(files[0]) if len(files) == 1 else f"{len(files)} files, such as {files[0]}"


def warn_of_repeats(files: Sequence[Path]) -> None:
    names = collections.defaultdict(list)
    for path in filter(Path.exists, files):
        status = path.stat()
        names[status.st_dev, status.st_ino or path].append(path)  # some file systems give only 0
    if repeated := [own for own in names.values() if len(own) > 1]:
        warn(
            f"{repeated[0][0]} and {repeated[0][1]} are the same file. Such files, {len(repeated)} "
            "in all, are read more than once, and may be both trained and tested on."
        )
