"""Chooses the GEMM's tile shape for each size among those that are right, and remembers it."""

import functools
import re
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from workbench._errors import BackendError, warn
from workbench.native.cache import read_record, write_record
from workbench.native.cuda import NON_ZEROS, CudaKernels, round_up

_FORMAT = 1
_ROUNDS, _REPEATS = 3, 3
_CHECKED_AT_ONCE = 2**24  # outputs, which bounds the memory of the dense product


def size_class(size: int) -> int:
    """`size` rounded up to three significant bits, so that ragged batches share one timing."""
    return round_up(size, 1 << max(0, size.bit_length() - 3))


class TileTuner:
    def __init__(self, kernels: CudaKernels, tiles: Sequence[int]) -> None:
        self._kernels, self._tiles = kernels, tiles
        gpu_name = re.sub("[^A-Za-z0-9]+", "-", kernels.gpu.name)
        self._file = kernels.path.with_suffix(f".{gpu_name}.json")
        self._best = self._read()

    def best(self, packed: Tensor, x: Tensor, bias: Tensor | None, y: Tensor) -> int:
        """The arguments are the GEMM's. May write to `y`."""
        key = f"{x.dtype} {size_class(y.shape[1])}x{x.shape[1]} {size_class(len(x))}"
        if key not in self._best:
            if len(self._tiles) == 1 or self._kernels.gpu.capturing():
                return self._tiles[0]
            gemm, tiles = self._kernels.gemm, self._right_tiles(x, bias, y)
            works = [functools.partial(gemm, tile, packed, x, bias, y) for tile in tiles]
            times = map(statistics.median, self._kernels.gpu.interleave(works, _ROUNDS, _REPEATS))
            self._best[key] = min(zip(times, tiles, strict=True))[1]
            self._write()
        return self._best[key]

    def _right_tiles(self, x: Tensor, bias: Tensor | None, y: Tensor) -> list[int]:
        """Those that give exactly the dense product at this size. The operands are small integers,
        since the caller's may be zeros, overflowed, or not 2:4."""
        generator = torch.Generator(x.device).manual_seed(0)

        def integers(*shape: int) -> Tensor:
            return x.new_empty(shape).random_(-2, 3, generator=generator)

        x, weight = integers(*x.shape), integers(y.shape[1], x.shape[1])
        bias = None if bias is None else integers(len(bias))
        self._kernels.select(weight, transposable=False, pruned=weight)
        packed, expected = self._kernels.pack(weight, NON_ZEROS, x.dtype), _exact(x, weight, bias)
        right, size = [], f"{len(weight)}x{x.shape[1]} weight at {len(x)} tokens in {x.dtype}"
        for tile in self._tiles:
            self._kernels.gemm(tile, packed, x, bias, y.fill_(torch.nan))
            if torch.equal(y, expected):
                right.append(tile)
            else:
                warn(f"cutlass's tile {tile} is wrong for a {size}, and is dropped for this size.")
        if not right:
            raise BackendError(f"every tile of cutlass is wrong for a {size}.")
        return right

    def _read(self) -> dict[str, int]:
        def usable(stored: Any) -> dict[str, int]:
            return {key: int(tile) for key, tile in stored["tiles"].items() if tile in self._tiles}

        return read_record(self._file, _FORMAT, usable) or {}

    def _write(self) -> None:
        try:
            write_record(self._file, _FORMAT, tiles=self._read() | self._best)
        except OSError as error:
            warn(f"tile timings cannot be saved in {self._file.parent} ({error.strerror}).")


def _exact(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Rounded once. In 16 bits, cuBLAS may round partial sums too."""
    y, step = x.new_empty(len(x), len(weight)), max(1, _CHECKED_AT_ONCE // max(weight.shape))
    weight, bias = weight.float(), None if bias is None else bias.float()
    with torch.autocast(x.device.type, enabled=False):
        for rows, sums in zip(x.split(step), y.split(step), strict=True):
            sums.copy_(torch.nn.functional.linear(rows.float(), weight, bias))
    return y
