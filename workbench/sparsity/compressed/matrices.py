"""Matrices that are too large to hold: a few entries on a constant, or a recipe for their rows.

None is ever written to.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workbench._errors import InputError
from workbench._scratch import tidily
from workbench.backends.masked import MaskedBackend
from workbench.nn.compressed.masks import Shape, merged, positions_of, slice_height
from workbench.nn.slicing.request import in_units

_MOST_ENTRIES = 2**20  # of a slice; more would leave the cache between one operator and the next
_BYTES_FOR_EACH = 64  # an entry of a slice, with all that is made from it


@dataclass(frozen=True)
class Space:
    """A layer's dense shape, and how much memory may be spent on looking at it."""

    name: str
    shape: Shape
    device: torch.device
    budget: int
    backend: MaskedBackend

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    def height(self, unit: int = 1) -> int:
        """The rows of a slice."""
        return slice_height(self.shape, min(_MOST_ENTRIES, self.budget // _BYTES_FOR_EACH), unit)


@dataclass(frozen=True)
class Scattered:
    space: Space
    positions: Tensor
    values: Tensor
    fill: Tensor  # (1,): every other entry
    depth = 0

    @classmethod
    def of(cls, space: Space, positions: Tensor, values: Tensor | None = None) -> "Scattered":
        """Zero elsewhere. With no values, it is the mask of these positions."""
        values = torch.ones_like(positions, dtype=torch.bool) if values is None else values
        return cls(space, positions, values, values.new_zeros(1))

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    def slices(self, height: int) -> Iterator[Tensor]:
        for rows, own, places in _cut(self.space, self.positions, height):
            flat = self.fill.repeat(rows * self.space.shape[1])
            yield flat.index_copy_(0, places, self.values[own]).view(rows, -1)

    def at(self, positions: Tensor) -> Tensor:
        if positions is self.positions:
            return self.values
        if not len(self.positions):
            return self.fill.expand(len(positions))
        places, found = self.space.backend.find(positions, self.positions)
        return torch.where(found, self.values.index_select(0, places), self.fill)


@dataclass(frozen=True)
class Sliced:
    space: Space
    dtype: torch.dtype
    slices: Callable[[int], Iterator[Tensor]]  # of so many rows each, from the top
    depth: int = 0  # how many operators it has put off
    magnitude_of: "Sliced | None" = None  # which can be ranked with no copy of each slice

    @classmethod
    def of(cls, space: Space, tensor: Tensor) -> "Sliced":
        """Of anything that broadcasts to the shape."""
        return cls(
            space, tensor.dtype, lambda height: iter(tensor.expand(space.shape).split(height))
        )

    def at(self, positions: Tensor) -> Tensor:
        height = self.space.height()
        pairs = zip(self.slices(height), _cut(self.space, positions, height), strict=True)
        return torch.cat([part.flatten().index_select(0, cut[2]) for part, cut in tidily(pairs)])


Matrix = Scattered | Sliced


def _cut(space: Space, positions: Tensor, height: int) -> Iterator[tuple[int, slice, Tensor]]:
    """For each slice: its rows, which of the positions lie in it, and where."""
    rows, columns = space.shape
    tops = [*range(0, rows, height), rows]
    ends = torch.searchsorted(positions, positions.new_tensor(tops) * columns).tolist()
    for i, top in enumerate(tops[:-1]):
        own = slice(ends[i], ends[i + 1])
        yield tops[i + 1] - top, own, positions[own] - top * columns


def within_slices(space: Space, positions: Tensor, height: int) -> Iterator[Tensor]:
    return (places for _, _, places in _cut(space, positions, height))


def picked(tensor: Tensor, mask: Tensor) -> Tensor:
    """`tensor[mask]`, faster."""
    return tensor.index_select(0, positions_of(mask))


def union(lists: Sequence[Tensor]) -> Tensor:
    first, *others = {id(own): own for own in lists}.values()
    return merged([first, *others]).unique_consecutive() if others else first


def mapped(function: Callable[..., Tensor], operands: Sequence[Matrix]) -> Matrix:
    """function: works entry by entry."""
    space = operands[0].space
    scattered = [own for own in operands if isinstance(own, Scattered)]
    if len(scattered) == len(operands):
        positions = union([own.positions for own in scattered])
        values = function(*(own.at(positions) for own in scattered))
        return Scattered(space, positions, values, function(*(own.fill for own in scattered)))
    probes = (torch.ones(1, dtype=own.dtype, device=space.device) for own in operands)

    def slices(height: int) -> Iterator[Tensor]:
        return map(function, *(own.slices(height) for own in operands))

    return Sliced(space, function(*probes).dtype, slices, 1 + max(own.depth for own in operands))


def where_true(mask: Matrix) -> Tensor:
    if isinstance(mask, Scattered) and not mask.fill.any():
        return mask.positions if mask.values.all() else picked(mask.positions, mask.values.bool())
    return in_each_slice(mask, lambda part: part.bool())


def in_each_slice(matrix: Matrix, choose: Callable[[Tensor], Tensor], unit: int = 1) -> Tensor:
    """The positions of the masks that are chosen for slices of a multiple of `unit` rows."""
    height, columns = matrix.space.height(unit), matrix.space.shape[1]
    masks = enumerate(map(choose, tidily(matrix.slices(height))))
    return torch.cat([positions_of(mask) + i * height * columns for i, mask in masks])


def reduced(matrix: Matrix, reduce: Callable[[Tensor], Tensor], adds: bool) -> Tensor:
    """Of all the entries. The parts' results are added up, or else reduced in their turn."""
    if isinstance(matrix, Sliced):
        parts = list(map(reduce, tidily(matrix.slices(matrix.space.height()))))
    else:
        parts = [reduce(matrix.values)] if len(matrix.values) else []
        if others := matrix.space.size - len(matrix.values):
            parts.append(reduce(matrix.fill) * others if adds else reduce(matrix.fill))
    return functools.reduce(torch.add, parts) if adds else reduce(torch.stack(parts))


def row_sums(matrix: Scattered, **options: Any) -> Tensor:
    (rows, columns), fill = matrix.space.shape, matrix.fill.sum(**options)
    own = matrix.positions // columns
    others = columns - torch.bincount(own, minlength=rows)
    rest = torch.where(others > 0, fill * others, 0)  # the fill may be infinite
    return rest.index_add_(0, own, matrix.values.to(rest.dtype))


def whole(matrix: Matrix) -> Tensor:
    result = torch.empty(matrix.space.shape, dtype=matrix.dtype, device=matrix.space.device)
    height = matrix.space.height()
    for rows, part in zip(result.split(height), matrix.slices(height), strict=True):
        rows.copy_(part)
    return result


def whole_within_budget(matrix: Matrix, cause: str) -> Tensor:
    space = matrix.space
    if (size := space.size * matrix.dtype.itemsize) > space.budget:
        raise InputError(
            f"{cause} needs all of {space.name} at once, which is {in_units(size)}, and the memory "
            f"budget is {in_units(space.budget)}. Raise memory_budget, or keep to the operators "
            "that docs/sparse-storage.md lists."
        )
    return whole(matrix)
