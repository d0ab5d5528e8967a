"""N:M masks, plain and transposable, in plain torch."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from workbench._errors import InputError, require_int


@dataclass(frozen=True)
class NM:
    """Keeps `n` of every `m` consecutive entries along the reduction axis.

    A transposable mask also keeps at most `n` in each column of each `m` x `m` tile.
    """

    n: int
    m: int
    transposable: bool = False

    def __post_init__(self) -> None:
        require_int(f"N in pattern '{self}'", self.n)
        require_int(f"M in pattern '{self}'", self.m)
        if self.n > self.m:
            raise InputError(
                f"pattern '{self}' keeps {self.n} of every {self.m}; N:M needs N <= M. "
                f"Did you mean '{NM(self.m, self.n, self.transposable)}'?"
            )

    def __str__(self) -> str:
        return f"{self.n}:{self.m}{'t' if self.transposable else ''}"

    @property
    def sparsity(self) -> float:
        return 1 - self.n / self.m

    def objection(self, outputs: int, reduction: int) -> str | None:
        if reduction < self.m:
            return f"its reduction axis has {reduction} entries, fewer than the {self.m} of a group"
        return None

    def choose(self, scores: Tensor) -> Tensor:
        # Padding follows the real entries of its row and column, so it loses every tie with them.
        lowest = -math.inf if scores.is_floating_point() else torch.iinfo(scores.dtype).min
        tiles = self._tiles(scores, lowest)
        order = tiles.flatten(-2).argsort(dim=-1, descending=True, stable=True)
        if self.transposable:
            keep = self._greedy(order)
        else:
            keep = torch.zeros_like(order, dtype=torch.bool).scatter_(
                -1, order[..., : self.n], True
            )
        matrix = keep.reshape(tiles.shape).transpose(-3, -2).flatten(-4, -3).flatten(-2)
        return matrix[..., : scores.shape[-2], : scores.shape[-1]].contiguous()

    def holds(self, mask: Tensor) -> bool:
        tiles = self._tiles(mask, False)
        return bool((tiles.sum(-1) <= self.n).all() and (tiles.sum(-2) <= self.n).all())

    def _tiles(self, matrix: Tensor, padding: float) -> Tensor:
        """(..., outputs, reduction) as (..., tile row, tile column, 1 or m, m)."""
        height = self.m if self.transposable else 1
        rows, columns = matrix.shape[-2:]
        padded = pad(matrix, (0, -columns % self.m, 0, -rows % height), value=padding)
        down, across = padded.shape[-2] // height, padded.shape[-1] // self.m
        return padded.reshape(*matrix.shape[:-2], down, height, across, self.m).transpose(-3, -2)

    def _greedy(self, order: Tensor) -> Tensor:
        """Visits each tile's entries in `order`, keeping those whose row and column have room."""
        in_row = order.new_zeros(*order.shape[:-1], self.m, dtype=torch.int16)
        in_column = torch.zeros_like(in_row)
        keep = torch.zeros_like(order, dtype=torch.bool)
        for entry in order.split(1, dim=-1):
            row, column = entry // self.m, entry % self.m
            room = (in_row.gather(-1, row) < self.n) & (in_column.gather(-1, column) < self.n)
            keep.scatter_(-1, entry, room)
            in_row.scatter_add_(-1, row, room.short())
            in_column.scatter_add_(-1, column, room.short())
        return keep
