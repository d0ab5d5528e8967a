"""The N:M rules in plain torch, each in a few dozen operators whatever the number of tiles.

NaN ranks highest, and the lowest row-major index wins a tie.
"""

import torch
from torch import Tensor

_WIDEST_COMPARED = 8  # beyond this, a sort is less work than comparing every pair


def largest_in_rows(groups: Tensor, n: int) -> Tensor:
    """The mask of the `n` highest scores along the last axis."""
    m = groups.shape[-1]
    if m > _WIDEST_COMPARED:
        order = groups.argsort(dim=-1, descending=True, stable=True)
        return torch.zeros_like(order, dtype=torch.bool).scatter_(-1, order[..., :n], True)
    planes = groups.movedim(-1, 0).contiguous()
    nan = planes.isnan()
    # Each entry starts as if all later ones outranked it, and every pair then corrects that.
    correction = torch.zeros_like(planes, dtype=torch.int8)
    for gap in range(1, m):
        earlier_wins = (planes[:-gap] >= planes[gap:]).logical_or_(nan[:-gap]).view(torch.int8)
        correction[:-gap].sub_(earlier_wins)
        correction[gap:].add_(earlier_wins)
    room = torch.arange(n - m + 1, n + 1, dtype=torch.int8, device=groups.device)
    return (correction < room.view(m, *[1] * (planes.ndim - 1))).movedim(0, -1)


def greedy_in_tiles(tiles: Tensor, n: int) -> Tensor:
    """Visits each square tile's entries from the highest score down, and keeps those whose row and
    column both hold fewer than `n` so far. tiles: (..., m, m)."""
    m, bits = tiles.shape[-1], (n - 1).bit_length() + 1
    order = tiles.flatten(-2).argsort(dim=-1, descending=True, stable=True)
    if 2 * m * bits < 64:
        kept = _visit_with_one_word(order, n, m, bits)
    else:
        kept = _visit_with_many_counters(order, n, m)
    return torch.empty_like(order, dtype=torch.bool).scatter_(-1, order, kept).view(tiles.shape)


def _visit_with_one_word(order: Tensor, n: int, m: int, bits: int) -> Tensor:
    """A tile's 2m counts share one integer, `bits` to each. They start so that the top bit of a
    count is set when its line is full."""
    places = range(0, 2 * m * bits, bits)
    dtype = torch.int32 if places.stop < 32 else torch.int64
    ones = 2 ** torch.arange(0, places.stop, bits, dtype=dtype, device=order.device)
    by_entry, visits = (ones[:m, None] + ones[m:]).flatten(), order.movedim(-1, 0)
    raises = by_entry.index_select(0, visits.flatten()).view(visits.shape)
    counts = torch.full_like(raises[0], sum(2 ** (bits - 1) - n << place for place in places))
    kept = []
    for step, full in zip(raises, raises * 2 ** (bits - 1), strict=True):
        kept.append((counts & full).logical_not())
        counts = torch.addcmul(counts, step, kept[-1])
    return torch.stack(kept).movedim(0, -1)


def _visit_with_many_counters(order: Tensor, n: int, m: int) -> Tensor:
    counts = order.new_zeros(*order.shape[:-1], 2 * m, dtype=torch.int16)
    kept = []
    for entry in order.split(1, dim=-1):
        lines = torch.cat([entry // m, m + entry % m], -1)
        kept.append((counts.gather(-1, lines) < n).all(-1, keepdim=True))
        counts.scatter_add_(-1, lines, kept[-1].short().expand_as(lines))
    return torch.cat(kept, -1)
