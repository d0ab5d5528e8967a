"""Writing a file so that no reader sees a part of it, and checking it."""

import contextlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from workbench._errors import InputError


@contextlib.contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def other_format(what: object, found: object, known: int) -> InputError:
    return InputError(
        f"{what} has format {found}, and this version reads format {known}. "
        "Upgrade sparse-workbench."
    )


def crc32(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            total = zlib.crc32(block, total)
    return total


def write_atomically(path: Path, content: bytes) -> None:
    with open_atomically(path) as file:
        file.write(content)
