"""Chooses the GEMM's tile shape for each size by timing, and remembers it beside the library."""

import functools
import json
import re
import statistics
from collections.abc import Sequence

from torch import Tensor

from workbench._errors import warn
from workbench._files import write_atomically
from workbench.native.cuda import CudaKernels, round_up

_FORMAT = 1
_ROUNDS, _REPEATS = 3, 3


def size_class(size: int) -> int:
    """`size` rounded up to three significant bits, so that ragged batches share one timing."""
    return round_up(size, 1 << max(0, size.bit_length() - 3))


class TileTuner:
    def __init__(self, kernels: CudaKernels, tiles: Sequence[int]) -> None:
        self._kernels, self._tiles = kernels, tiles
        self._file = kernels.path.with_suffix(
            f".{re.sub('[^A-Za-z0-9]+', '-', kernels.gpu.name)}.json"
        )
        self._best = self._read()

    def best(self, packed: Tensor, x: Tensor, bias: Tensor | None, y: Tensor) -> int:
        """The arguments are the GEMM's. May write to `y`."""
        key = f"{x.dtype} {size_class(y.shape[1])}x{x.shape[1]} {size_class(len(x))}"
        if key not in self._best:
            if len(self._tiles) == 1 or self._kernels.gpu.capturing():
                return self._tiles[0]
            gemm = self._kernels.gemm
            works = [functools.partial(gemm, tile, packed, x, bias, y) for tile in self._tiles]
            times = map(statistics.median, self._kernels.gpu.interleave(works, _ROUNDS, _REPEATS))
            self._best[key] = min(zip(times, self._tiles, strict=True))[1]
            self._write()
        return self._best[key]

    def _read(self) -> dict[str, int]:
        """What is missing or damaged is only timed again."""
        try:
            stored = json.loads(self._file.read_bytes())
            tiles = stored["tiles"] if stored["format"] == _FORMAT else {}
            return {key: int(tile) for key, tile in tiles.items() if tile in self._tiles}
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return {}

    def _write(self) -> None:
        content = {"format": _FORMAT, "tiles": self._read() | self._best}
        try:
            write_atomically(self._file, json.dumps(content, indent=1).encode())
        except OSError as error:
            warn(f"tile timings cannot be saved in {self._file.parent} ({error.strerror}).")
