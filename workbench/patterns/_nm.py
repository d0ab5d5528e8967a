"""N:M masks, plain and transposable."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench._errors import InputError, require_choice, require_int
from workbench.patterns import _kernels
from workbench.patterns._stack import LONGEST, from_tiles, in_pieces, tiles
from workbench.patterns._tile_rules import greedy_in_tiles, largest_in_rows

ALGORITHMS = ("greedy", "best")
_WIDEST_TILE = 256  # its entries are visited one by one


@dataclass(frozen=True)
class NM:
    """Keeps `n` of every `m` consecutive weights along the reduction axis: "2:4", or "2:4t".

    Args:
        n: How many weights of a group stay.
        m: How many weights a group has.
        transposable: Also keep at most `n` in each column of each `m` x `m` tile.
        algorithm: How a transposable mask is chosen: from the highest score down ("greedy"), or
            for the highest total ("best").

    Example:
        >>> wb.make_mask(torch.tensor([3.0, 1.0, 4.0, 2.0]), wb.patterns.NM(1, 4))
        tensor([False, False,  True, False])
    """

    n: int
    m: int
    transposable: bool = False
    algorithm: str = "greedy"

    def __post_init__(self) -> None:
        require_choice("algorithm", self.algorithm, ALGORITHMS)
        require_int(f"N in pattern '{self}'", self.n)
        require_int(
            f"M in pattern '{self}'", self.m, most=_WIDEST_TILE if self.transposable else LONGEST
        )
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

    @property
    def _is_greedy_2to4(self) -> bool:
        """Whether it follows the rule that the kernels have: kernels/common/tile_rule.h."""
        greedy = type(self) is NM and (self.algorithm == "greedy" or not self.transposable)
        return greedy and (self.n, self.m) == (2, 4)

    @property
    def _tile(self) -> tuple[int, int]:
        return self.m if self.transposable else 1, self.m

    def choose(self, scores: Tensor) -> Tensor:
        return self._choose(scores, bulk=not scores.is_cpu)

    def _choose(self, scores: Tensor, bulk: bool) -> Tensor:
        if self.transposable and self.algorithm == "best":
            return _kernels.best(scores, self.n, self.m)
        return in_pieces(self._by_rank, scores, *self._tile, bulk)

    def holds(self, mask: Tensor) -> bool:
        tiled, dtype = tiles(mask, *self._tile, False), torch.uint8 if self.m < 256 else None
        axes = (-1, -2) if self.transposable else (-1,)
        return all(bool((tiled.sum(axis, dtype=dtype) <= self.n).all()) for axis in axes)

    def _by_rank(self, scores: Tensor) -> Tensor:
        # Padding follows the real entries of its row and column, so it loses every tie with them.
        lowest = -math.inf if scores.is_floating_point() else torch.iinfo(scores.dtype).min
        tiled = tiles(scores, *self._tile, lowest)
        rule = greedy_in_tiles if self.transposable else largest_in_rows
        return from_tiles(rule(tiled, self.n), scores.shape)
