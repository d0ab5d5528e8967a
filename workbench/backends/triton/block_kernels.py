# mypy: disable-error-code="no-untyped-def"
"""Products that skip a matrix's empty tiles. A tile is SIDE x SIDE, and live if it is not all zero.

    matrix       live      lists          tiles
    A . B .     1 0 1 0    2 | 0 2 ? ?    A ? B ?      a list is a count, then that many columns;
    . . . C     0 0 0 1    1 | 3 ? ? ?    ? ? ? C      ? is never written, and never read

Each of `tiles` is contiguous, padded with zeros and in the products' dtype, so the product is one
kernel whatever the matrix's strides, size and dtype. Triton reads a parameter's annotation as its
type on the device, so only the constants have one.
"""

import triton
import triton.language as tl


@triton.jit
def _span(index, SIZE: tl.constexpr):
    return index.to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def gather_tiles(matrix, tiles, live, rows, columns, row_stride, column_stride, SIDE: tl.constexpr):
    """One program for each tile."""
    tile, across = tl.program_id(0), tl.cdiv(columns, SIDE)
    row, column = _span(tile // across, SIDE)[:, None], _span(tile % across, SIDE)[None, :]
    inside = (row < rows) & (column < columns)
    values = tl.load(matrix + row * row_stride + column * column_stride, inside, other=0.0)
    is_live = tl.max((values != 0).to(tl.int32))
    tl.store(live + tile, is_live)
    if is_live != 0:
        places = _span(tile, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
        tl.store(tiles + places, values.to(tiles.dtype.element_ty))


@triton.jit(do_not_specialize=["across"])
def list_tiles(live, lists, across, CHUNK: tl.constexpr):
    """One program for each row of tiles. A list is in order, so that sums repeat bit for bit."""
    row = tl.program_id(0).to(tl.int64)
    own, count = lists + row * (across + 1), 0
    for first in range(0, across, CHUNK):
        column = first + tl.arange(0, CHUNK)
        flags = tl.load(live + row * across + column, column < across, other=0)
        tl.store(own + count + tl.cumsum(flags, 0), column, flags != 0)
        count += tl.sum(flags)
    tl.store(own, count)


@triton.jit(do_not_specialize=["tokens", "biased_rows"])
def multiply(
    x, tiles, lists, bias, y, tokens, rows, columns, x_stride, biased_rows,
    SIDE: tl.constexpr, TOKENS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """y = x @ matrix.T + bias. One program for each row of tiles and each TOKENS tokens.

    Neighbouring programs share their tokens, so that x is read from memory once and then from L2.
    """
    down, across = tl.cdiv(rows, SIDE), tl.cdiv(columns, SIDE)
    tile_row = (tl.program_id(0) % down).to(tl.int64)
    token, row = _span(tl.program_id(0) // down, TOKENS)[:, None], _span(tile_row, SIDE)[None, :]
    own, step = lists + tile_row * (across + 1), tl.arange(0, STEP)
    inputs = x + token * x_stride + step[None, :]
    weights = tiles + tile_row * across * (SIDE * SIDE) + step[:, None]
    weights += tl.arange(0, SIDE)[None, :] * SIDE
    STEPS: tl.constexpr = SIDE // STEP
    total = tl.zeros((TOKENS, SIDE), tl.float32)
    for i in range(tl.load(own) * STEPS):
        tile_column, within = tl.load(own + 1 + i // STEPS), i % STEPS * STEP
        first = tl.multiple_of(tile_column * SIDE + within, STEP)
        left = tl.load(inputs + first, (token < tokens) & (first + step < columns)[None, :], 0.0)
        right = tl.load(weights + (tile_column.to(tl.int64) * (SIDE * SIDE) + within))
        total = tl.dot(left, right, total)
    total += tl.load(bias + row, row < biased_rows, other=0.0).to(tl.float32)
    tl.store(y + token * rows + row, total.to(y.dtype.element_ty), (token < tokens) & (row < rows))


@triton.jit(do_not_specialize=["tokens", "share"])
def sample_gradient(
    dy, x, mask, sums, tokens, share, rows, columns, dy_stride, x_stride,
    SIDE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """sums[part] = dy.T @ x over that part's `share` of the tokens, in the tiles where `mask` keeps
    anything, and zero in the rest. One program for each tile and part."""
    tile, part, across = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.cdiv(columns, SIDE)
    row, column = _span(tile // across, SIDE)[:, None], _span(tile % across, SIDE)[None, :]
    places, inside = row * columns + column, (row < rows) & (column < columns)
    is_kept = tl.max(tl.load(mask + places, inside, other=0).to(tl.int32))
    first, step = part * share, tl.arange(0, STEP)
    count = tl.where(is_kept != 0, tl.minimum(tokens - first, share), 0).to(tl.int32)
    slopes = dy + (first + step)[None, :] * dy_stride + row
    inputs = x + (first + step)[:, None] * x_stride + column
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for done in range(0, count, STEP):
        left = tl.load(slopes, (row < rows) & (step < count - done)[None, :], other=0.0)
        right = tl.load(inputs, (step < count - done)[:, None] & (column < columns), other=0.0)
        total = tl.dot(left, right, total)
        slopes += tl.cast(dy_stride, tl.int64) * STEP
        inputs += tl.cast(x_stride, tl.int64) * STEP
    tl.store(sums + part * rows * columns + places, total.to(sums.dtype.element_ty), inside)
