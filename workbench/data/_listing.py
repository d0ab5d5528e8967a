"""Lists a user's folder without what editors, archivers and file managers leave in it."""

import unicodedata
from collections.abc import Collection
from pathlib import Path

from workbench._errors import InputError

_STRAY = (".", "~$", "__MACOSX", "@eaDir")


def entries(folder: Path) -> list[Path]:
    """In the same order on every file system."""
    try:
        found = [path for path in folder.iterdir() if not path.name.startswith(_STRAY)]
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}.") from None
    return sorted(found, key=lambda path: unicodedata.normalize("NFC", path.name))


def files_in(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """At any depth, and with the suffix in either letter case."""
    found = []
    for path in entries(folder):
        if path.is_dir():
            found += files_in(path, suffixes)
        elif path.suffix.lower() in suffixes:
            found.append(path)
    return found
