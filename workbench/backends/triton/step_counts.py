"""The counts and sums behind the mask statistics, in one pass. See backends/mask_counts.py."""

import triton
import triton.language as tl

from workbench.backends.triton.step_numbers import Block, widened


@triton.jit
def mask_counts(
    weight: Block,
    latent: Block,
    mask: Block,
    previous: Block,
    history: Block,
    totals: Block,
    live_outputs: Block,
    live_inputs: Block,
    positions: int,
    rows: int,
    columns: int,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The inputs are a contiguous (groups, positions, rows, columns). Each program writes its own
    line of `totals`, so that no sum depends on the order in which they run. The two `live` arrays
    start as zeros."""
    down, across, own = tl.cdiv(rows, HEIGHT), tl.cdiv(columns, WIDTH), tl.program_id(0)
    matrix = (own // across // down).to(tl.int64)
    row = own // across % down * HEIGHT + tl.arange(0, HEIGHT)
    column = own % across * WIDTH + tl.arange(0, WIDTH)
    at = (matrix * rows + row[:, None]) * columns + column[None, :]
    inside = (row[:, None] < rows) & (column[None, :] < columns)

    dense = tl.where(inside, widened(tl.load(weight + at, inside)), 0.0)
    keep, seen = tl.load(mask + at, inside, 0) != 0, tl.load(history + at, inside, 0)
    present, first = dense != 0, seen & 2 != 0
    if latent is not None:
        dense = tl.where(keep | present | ~inside, dense, widened(tl.load(latent + at, inside)))
    size = tl.abs(dense)
    kept = tl.where(keep, size, 0.0)
    flips = keep ^ (tl.load(previous + at, inside, 0) != 0)
    terms = (
        present,
        keep,
        flips,
        seen != 0,
        first,
        first & keep,
        kept,
        size,
        kept * kept,
        size * size,
    )
    for i in tl.static_range(10):
        tl.store(totals + own * 10 + i, tl.sum(terms[i].to(tl.float32)))

    group, counts = matrix // positions, present.to(tl.int32)
    tl.store(live_outputs + group * rows + row, 1, tl.max(counts, 1) != 0)
    tl.store(live_inputs + group * columns + column, 1, tl.max(counts, 0) != 0)
