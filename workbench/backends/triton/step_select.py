"""Chooses N:M and 2:4t masks, and writes all that follows from them in the same pass.

Every tensor of a call is (matrices, rows, columns) with the same strides. An output may be None.
"""

import triton
import triton.language as tl

from workbench.backends.triton.step_numbers import (
    PADDING,
    TAKEN,
    Block,
    bits,
    masked,
    rank_key,
    rounded,
    widened,
)

# A round settles at least the highest entry that is still wrong, and the top two never are.
_ROUNDS = tl.constexpr(14)


@triton.jit
def _locate(sizes: tl.tuple, strides: tl.tuple, HEIGHT: int, WIDTH: int, TILES: int) -> tl.tuple:
    """For each of this program's tiles: the offset of its first row, the number of rows from
    there to the matrix's end, and its columns. A tile beyond the last has no rows."""
    down, across = tl.cdiv(sizes[1], HEIGHT), tl.cdiv(sizes[2], WIDTH)
    tile = tl.program_id(0) * TILES + tl.arange(0, TILES)[:, None]
    matrix, row = tile // across // down, tile // across % down * HEIGHT
    start = matrix.to(tl.int64) * strides[0] + row.to(tl.int64) * strides[1]
    return start, tl.where(matrix < sizes[0], sizes[1] - row, 0), tile % across * WIDTH


@triton.jit
def _groups(sizes: tl.tuple, strides: tl.tuple, M: int, LANES: int, TILES: int) -> tl.tuple:
    """Offsets as (TILES, LANES), a group of M to a line, and which of them exist."""
    start, rows, first = _locate(sizes, strides, 1, M, TILES)
    lane = tl.arange(0, LANES)[None, :]
    inside = (rows > 0) & (first + lane < sizes[2])
    if M < LANES:
        inside &= lane < M
    return start + (first + lane).to(tl.int64) * strides[2], inside


@triton.jit
def _write(
    at: Block,
    inside: Block,
    values: Block,
    keep: Block,
    mask: Block,
    pruned: Block,
    copy: Block,
    history: Block,
) -> None:
    tl.store(mask + at, keep.to(tl.uint8), inside)
    if copy is not None:
        tl.store(copy + at, values, inside)
    if pruned is not None:
        tl.store(pruned + at, masked(values, keep), inside)
    if history is not None:  # few weights are ever new, so this is a read and hardly a write
        seen = tl.load(history + at, inside, 0)
        tl.store(history + at, seen | 1, inside & keep & (seen & 1 == 0))


@triton.jit
def select_in_rows(
    weight: Block,
    mask: Block,
    pruned: Block,
    copy: Block,
    history: Block,
    sizes: tl.tuple,
    strides: tl.tuple,
    N: tl.constexpr,
    M: tl.constexpr,
    LANES: tl.constexpr,
    BY_SIGN: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    at, inside = _groups(sizes, strides, M, LANES, TILES)
    values, lane = tl.load(weight + at, inside), tl.arange(0, LANES)[None, :]
    key = tl.where(inside, rank_key(values, BY_SIGN), PADDING)
    for _ in tl.static_range(N):
        highest = tl.max(key, 1, keep_dims=True)
        first = tl.min(tl.where(key == highest, lane, LANES), 1, keep_dims=True)
        key = tl.where(lane == first, TAKEN, key)
    _write(at, inside, values, key == TAKEN, mask, pruned, copy, history)


@triton.jit
def _rivals(keys: tl.tuple, FLIP: tl.constexpr) -> Block:
    """Bit e: entry e ^ FLIP of the tile outranks entry e."""
    outranked = tl.zeros_like(keys[0])
    for e in tl.static_range(16):
        if e < e ^ FLIP:
            outranked |= tl.where(keys[e ^ FLIP] > keys[e], 1 << e, 1 << (e ^ FLIP))
    return outranked


@triton.jit
def _exchanged(keep: Block, FLIP: tl.constexpr, LOW: tl.constexpr) -> Block:
    """Bit e becomes bit e ^ FLIP. LOW has the bits e in which FLIP is not set."""
    return (keep & LOW) << FLIP | keep >> FLIP & LOW


@triton.jit
def _crowded(keep: Block, rivals: tl.tuple, STEP: tl.constexpr, LOWS: tl.constexpr) -> Block:
    """The entries that two kept ones outrank in their row (STEP 1) or column (STEP 4)."""
    near, far = _exchanged(keep, STEP, LOWS & 0xFFFF), _exchanged(keep, 2 * STEP, LOWS >> 16)
    a, b, c = near & rivals[0], far & rivals[1], _exchanged(far, STEP, LOWS & 0xFFFF) & rivals[2]
    return a & b | c & (a | b)


@triton.jit
def select_in_tiles(
    weight: Block,
    mask: Block,
    pruned: Block,
    copy: Block,
    history: Block,
    sizes: tl.tuple,
    strides: tl.tuple,
    BY_SIGN: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """The rule of kernels/common/tile_rule.h. A thread holds a whole 4x4 tile, as four vectors, and
    settles its mask in the 16 low bits of one integer."""
    start, rows, first = _locate(sizes, strides, 4, 4, TILES)
    lane = tl.arange(0, 4)[None, :]
    at, in_row = start + (first + lane).to(tl.int64) * strides[2], first + lane < sizes[2]
    values: tl.tuple = ()
    keys: tl.tuple = ()
    for r in tl.static_range(4):
        inside = in_row & (r < rows)
        values += (tl.load(weight + at + r * strides[1], inside),)
        key = tl.where(inside, rank_key(values[r], BY_SIGN), PADDING)
        even, odd = tl.split(tl.reshape(key, (TILES, 2, 2)))
        k0, k2 = tl.split(even)
        k1, k3 = tl.split(odd)
        keys += (k0, k1, k2, k3)
    in_rows = _rivals(keys, 1), _rivals(keys, 2), _rivals(keys, 3)
    in_columns = _rivals(keys, 4), _rivals(keys, 8), _rivals(keys, 12)
    keep = tl.full((TILES,), 0xFFFF, tl.int32)
    for _ in range(_ROUNDS):
        keep = ~(_crowded(keep, in_rows, 1, 0x33335555) | _crowded(keep, in_columns, 4, 0xFF0F0F))
    for r in tl.static_range(4):
        kept = keep[:, None] >> (4 * r + lane) & 1 != 0
        inside = in_row & (r < rows)
        _write(at + r * strides[1], inside, values[r], kept, mask, pruned, copy, history)


@triton.jit
def soft_threshold(
    weight: Block,
    mask: Block,
    soft: Block,
    scale: float,
    sizes: tl.tuple,
    strides: tl.tuple,
    M: tl.constexpr,
    LANES: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    at, inside = _groups(sizes, strides, M, LANES, TILES)
    values, keep = tl.load(weight + at, inside), tl.load(mask + at, inside, 1) != 0
    size = bits(widened(values)) & 0x7FFFFFFF  # compared as integers, which puts NaN highest
    threshold = tl.max(tl.where(keep, 0, size), 1, keep_dims=True)
    left = size.to(tl.float32, bitcast=True) - threshold.to(tl.float32, bitcast=True)
    left = widened(rounded(tl.where(left < 0, 0.0, left), values.dtype))
    signed = (bits(left) & 0x7FFFFFFF | bits(values) & TAKEN).to(tl.float32, bitcast=True)
    tl.store(soft + at, masked(rounded(signed * scale, values.dtype), keep), inside)
