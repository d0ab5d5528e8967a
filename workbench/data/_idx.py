"""Reads the IDX files of the MNIST family, gzipped or not."""

import functools
import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from workbench._errors import InputError

_GZIP_MAGIC = b"\x1f\x8b"
_UNSIGNED_BYTE = 8


@functools.lru_cache(maxsize=4)  # a data set's files, which each job of a sweep reads again
def _unzipped(content: bytes) -> bytes:
    return gzip.decompress(content)


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    def damaged(how: object) -> InputError:
        return InputError(f"{path} is damaged: {how}. Replace it with a fresh copy.")

    try:
        content = path.read_bytes()
        if content.startswith(_GZIP_MAGIC):  # browsers unzip a download and keep its name
            content = _unzipped(content)
    except (OSError, EOFError, zlib.error) as error:
        raise damaged(error) from None
    header = 4 + 4 * dimensions
    if len(content) < header or content[:4] != bytes([0, 0, _UNSIGNED_BYTE, dimensions]):
        raise damaged(f"it does not start as a {dimensions}-dimensional IDX file of bytes does")
    shape = np.frombuffer(content, ">u4", dimensions, offset=4).tolist()
    if len(content) - header != math.prod(shape):
        raise damaged(f"it declares {math.prod(shape)} bytes and holds {len(content) - header}")
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape).copy()
