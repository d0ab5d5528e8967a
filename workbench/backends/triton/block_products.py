"""Launches the block kernels. Nothing here waits for the GPU, so a CUDA graph can capture it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.backends.triton import block_kernels as kernels
from workbench.native import machine

CHUNK = 256  # tiles that are listed at once
_OPTIONS = {"enable_fp_fusion": True}  # it changes nothing here, but Triton 3.9 warns if not told
_LEAST_SHARE = 512  # tokens in one part of a weight gradient
_TILES_TO_FILL = 8  # a multiprocessor, when about one in eight is live


def product_options(side: int) -> dict[str, Any]:
    """Reasoned, not measured. They fit the 99 kB of shared memory that the smallest GPUs have, and
    the load of a list's entry takes up half of the stages."""
    warps = 8 if side > 64 else 4
    return {"SIDE": side, "TOKENS": 128, "STEP": min(side, 64), "num_warps": warps, "num_stages": 5}


def gradient_options(side: int) -> dict[str, Any]:
    warps = 8 if side > 64 else 4
    return {"SIDE": side, "STEP": 64 if side > 32 else 128, "num_warps": warps, "num_stages": 3}


class Packed(NamedTuple):
    """See block_kernels.py."""

    tiles: Tensor  # (down, across, side, side)
    lists: Tensor  # (down, 1 + across)
    rows: int


def pack(matrix: Tensor, side: int, dtype: torch.dtype) -> Packed:
    rows, columns = matrix.shape
    down, across = -(-rows // side), -(-columns // side)
    tiles = matrix.new_empty((down, across, side, side), dtype=dtype)
    live = matrix.new_empty((down, across), dtype=torch.int32)
    lists = live.new_empty((down, 1 + across))
    kernels.gather_tiles[(down * across,)](
        matrix, tiles, live, rows, columns, *matrix.stride(), SIDE=side, **_OPTIONS
    )
    kernels.list_tiles[(down,)](live, lists, across, CHUNK=CHUNK, **_OPTIONS)
    return Packed(tiles, lists, rows)


def multiply(x: Tensor, packed: Packed, bias: Tensor | None) -> Tensor:
    """x @ matrix.T + bias. x: (tokens, columns)."""
    x, (tokens, columns) = _by_rows(x), x.shape
    options, y = product_options(packed.tiles.shape[-1]), x.new_empty((tokens, packed.rows))
    shift = y if bias is None else bias.contiguous()  # without one, any address of its type will do
    kernels.multiply[(len(packed.lists) * -(-tokens // options["TOKENS"]),)](
        *(x, packed.tiles, packed.lists, shift, y),
        *(tokens, packed.rows, columns, x.stride(0), 0 if bias is None else packed.rows),
        **options,
        **_OPTIONS,
    )
    return y


def parts_of_gradient(tokens: int, tiles: int, device: torch.device) -> int:
    """A small weight has too few tiles to fill the GPU, so its tokens are shared out as well."""
    wanted = _TILES_TO_FILL * machine.processors(device) // tiles
    return max(1, min(wanted, tokens // _LEAST_SHARE))


def sampled_gradient(dy: Tensor, x: Tensor, mask: Tensor, side: int, dtype: torch.dtype) -> Tensor:
    """dy.T @ x in each tile where `mask` keeps anything, and zero elsewhere."""
    dy, x, (rows, columns), tokens = _by_rows(dy), _by_rows(x), mask.shape, len(x)
    tiles = -(-rows // side) * -(-columns // side)
    parts = parts_of_gradient(tokens, tiles, x.device)
    sums = x.new_empty((parts, rows, columns), dtype=dtype if parts == 1 else torch.float32)
    kernels.sample_gradient[(tiles, parts)](
        *(dy, x, mask.contiguous().view(torch.uint8), sums),
        *(tokens, -(-tokens // parts), rows, columns, dy.stride(0), x.stride(0)),
        **gradient_options(side),
        **_OPTIONS,
    )
    return sums[0] if parts == 1 else sums.sum(0).to(dtype)


def _by_rows(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()
