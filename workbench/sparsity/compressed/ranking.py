"""Chooses a compressed layer's mask as a list of positions, as a dense layer would choose it."""

import dataclasses
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from workbench._scratch import tidily
from workbench.nn.compressed import masks
from workbench.nn.compressed.masks import ascending, merged, positions_of
from workbench.patterns import NM, Block, FanIn, Pattern
from workbench.patterns._ranking import finite, kept_count, summable, top
from workbench.sparsity.compressed import matrices
from workbench.sparsity.compressed.matrices import Matrix, Scattered, Sliced, Space, picked


def highest(
    scores: Matrix,
    count: int,
    without: Tensor | None = None,
    cleaned: Callable[[Tensor], Tensor] = lambda values: values,
) -> tuple[Tensor, Tensor]:
    """The positions of the `count` highest scores, and those scores.

    `cleaned` may change a score that is not finite, but only NaN's rank.
    """
    space = scores.space
    without = torch.empty(0, dtype=torch.int64, device=space.device) if without is None else without
    if count <= 0:
        return without[:0], without[:0].to(scores.dtype)
    if isinstance(scores, Sliced):
        return _highest_in_slices(scores, count, without, cleaned)
    positions, fill = scores.positions, cleaned(scores.fill)
    if len(without):
        positions = picked(positions, ~space.backend.find(positions, without)[1])
    values = cleaned(scores.at(positions))
    if fill.isnan() or torch.count_nonzero(_above(values, fill)) < count:  # some of the fill is due
        enough = min(space.size, count + len(scores.positions) + len(without))
        positions = matrices.union([positions, torch.arange(enough, device=space.device)])
        positions = picked(positions, ~space.backend.find(positions, without)[1])
        values = cleaned(scores.at(positions))
    return _best(space, positions, values, count)


def _highest_in_slices(
    scores: Sliced, count: int, without: Tensor, cleaned: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Holds the best so far, and takes from each slice only what beats the least of those."""
    space, height = scores.space, scores.space.height()
    positions, values, least = list[Tensor](), list[Tensor](), None
    by_magnitude = scores.magnitude_of is not None
    slices = (scores.magnitude_of or scores).slices(height)
    parts = zip(slices, matrices.within_slices(space, without, height), strict=True)

    def ranked(own: Tensor) -> Tensor:
        return cleaned(own.abs() if by_magnitude else own)

    for number, (part, excluded) in enumerate(tidily(parts)):
        flat = part.flatten()
        if least is None:
            free = torch.ones_like(flat, dtype=torch.bool).index_fill_(0, excluded, False)
            many = count < len(flat) - len(excluded)
            places = positions_of(space.backend.top(ranked(flat), count, free) if many else free)
        else:
            places = space.backend.places_above(flat, least, excluded, by_magnitude)
        values.append(ranked(flat.index_select(0, places)))
        positions.append(places.add_(number * height * space.shape[1]))
        if sum(map(len, values)) >= (count if least is None else 2 * count):
            best = _best(space, torch.cat(positions), torch.cat(values), count)
            positions, values = [best[0]], [best[1]]
            least = best[1].nan_to_num(math.inf, math.inf, -math.inf).min()
    return _best(space, torch.cat(positions), torch.cat(values), count)


def _above(values: Tensor, least: Tensor) -> Tensor:
    """NaN is above everything."""
    if values.is_cpu and values.dtype == torch.float32:  # where NumPy compares faster
        return torch.from_numpy(~(values.numpy() <= least.numpy()))
    return ~(values <= least)


def _top(space: Space, values: Tensor, count: int) -> Tensor:
    every = torch.ones_like(values, dtype=torch.bool)
    return every if count >= len(values) else space.backend.top(values, count, every)


def _best(space: Space, positions: Tensor, values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    places = positions_of(_top(space, values, count))
    return positions.index_select(0, places), values.index_select(0, places)


def highest_in_rows(scores: Matrix, count: int) -> Tensor:
    if isinstance(scores, Scattered) and not scores.fill.isnan():
        rows, columns = scores.space.shape
        above = _above(scores.values, scores.fill)
        positions, values = picked(scores.positions, above), picked(scores.values, above)
        lengths = torch.bincount(positions // columns, minlength=rows)
        width = int(lengths.max())
        if lengths.min() >= count and rows * width <= 4 * len(positions):
            used = torch.arange(width, device=lengths.device) < lengths[:, None]
            table = scores.fill.repeat(rows, width).masked_scatter_(used, values)
            return picked(positions, top(table, count)[used])
    return matrices.in_each_slice(scores, lambda part: top(part, count))


def choose(scores: Matrix, pattern: Pattern, room: int) -> Tensor:
    """Blocks stop short of more than `room` entries."""
    space = scores.space
    if isinstance(pattern, NM):
        return matrices.in_each_slice(scores, pattern.choose, masks.tile_of(pattern)[0])
    if isinstance(pattern, FanIn):
        return highest_in_rows(scores, kept_count(space.shape[1], pattern.sparsity or 0))
    budget = kept_count(space.size, pattern.sparsity)
    if not isinstance(pattern, Block):
        return highest(scores, budget)[0]
    tile = masks.tile_of(pattern)
    blocks, means = highest(_pooled(scores, pattern), masks.most_blocks(tile, space.shape, budget))
    order = blocks[means.argsort(descending=True, stable=True)]
    return masks.spread(masks.leading_blocks(order, pattern, space.shape, room), tile, space.shape)


def drop(mask: Tensor, scores: Matrix, pattern: Pattern, fraction: float) -> Tensor:
    """As `LayerView.drop`."""
    tile, shape = masks.tile_of(pattern), scores.space.shape
    if isinstance(pattern, Block):
        mask = ascending(masks.tiles_of(mask, tile, shape)).unique_consecutive()
        scores = _pooled(scores, pattern)
    count = len(mask) - math.floor(fraction * len(mask) + 1e-9)
    stay = picked(mask, _top(scores.space, scores.at(mask), count))
    return masks.spread(stay, tile, shape) if isinstance(pattern, Block) else stay


def grow(mask: Tensor, scores: Matrix, pattern: Pattern, count: int, room: int) -> Tensor:
    """As `LayerView.grow`."""
    if not isinstance(pattern, NM | FanIn | Block):
        return merged([mask, highest(scores, count - len(mask), mask, finite)[0]])
    if not isinstance(pattern, NM):
        pattern = pattern.at(1 - count / scores.space.size)
    ranked = matrices.mapped(
        lambda own, kept: finite(own, scores.space.size).masked_fill_(kept, math.inf),
        (scores, Scattered.of(scores.space, mask)),
    )
    return choose(ranked, pattern, room)


def _pooled(scores: Matrix, pattern: Block) -> Matrix:
    """The mean of each block."""
    tile, space = masks.tile_of(pattern), scores.space
    grid = masks.grid_of(tile, space.shape)
    small = dataclasses.replace(space, shape=grid, budget=space.budget // (tile[0] * tile[1]))
    dtype = summable(torch.empty(0, dtype=scores.dtype))
    if isinstance(scores, Sliced):

        def slices(height: int) -> Iterator[Tensor]:
            parts = scores.slices(height * tile[0])
            return (pattern._pool(part).view(-1, grid[1]) for part in parts)

        return Sliced(small, dtype, slices, scores.depth)
    numbers, fill = masks.tiles_of(scores.positions, tile, space.shape), scores.fill.to(dtype)
    blocks, owners, counts = numbers.unique(return_inverse=True, return_counts=True)
    sizes = masks.sizes_of(blocks, tile, space.shape)
    sums = torch.where(counts < sizes, fill * (sizes - counts), 0)
    return Scattered(
        small, blocks, sums.index_add_(0, owners, scores.values.to(dtype)) / sizes, fill
    )
