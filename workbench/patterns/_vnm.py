"""V:N:M masks, which reach sparsities beyond 2:4's on the same hardware. Castro et al. 2023."""

from dataclasses import dataclass

import torch
from torch import Tensor

from workbench._errors import InputError, require_int
from workbench.patterns._nm import NM
from workbench.patterns._ranking import summable
from workbench.patterns._stack import LONGEST, in_pieces, tiles

_LIVE = 4


@dataclass(frozen=True)
class VNM:
    """Keeps 4 columns of each block, and `n` weights of those in each row: "64:2:8".

    Args:
        v: The rows in a block.
        n: How many weights each row of a block keeps, at most 4.
        m: The columns in a block. The 4 of the highest total score stay.

    Example:
        >>> wb.make_mask(torch.rand(4, 8), wb.patterns.VNM(4, 2, 8)).sum(1)
        tensor([2, 2, 2, 2])
    """

    v: int
    n: int
    m: int

    def __post_init__(self) -> None:
        for name, size in zip("VNM", (self.v, self.n, self.m), strict=True):
            require_int(f"{name} in pattern '{self}'", size, most=LONGEST)
        if not self.n <= _LIVE <= self.m:
            raise InputError(
                f"pattern '{self}' keeps {self.n} of {_LIVE} live columns among {self.m}; "
                f"V:N:M needs N <= {_LIVE} <= M, as in '64:2:8'."
            )

    def __str__(self) -> str:
        return f"{self.v}:{self.n}:{self.m}"

    @property
    def sparsity(self) -> float:
        return 1 - self.n / self.m

    def objection(self, outputs: int, reduction: int) -> str | None:
        return NM(self.n, self.m).objection(outputs, reduction)

    def choose(self, scores: Tensor) -> Tensor:
        return self._choose(scores, bulk=not scores.is_cpu)

    def _choose(self, scores: Tensor, bulk: bool) -> Tensor:
        return in_pieces(self._by_rank, scores, self.v, self.m, bulk)

    def _by_rank(self, scores: Tensor) -> Tensor:
        dtype = summable(scores)
        scores = scores.to(dtype).clamp(min=torch.finfo(dtype).min)  # so above a dead column's
        live = NM(_LIVE, self.m)._by_rank(self._columns(scores).sum(-1))
        live = live.repeat_interleave(min(self.v, scores.shape[-2]), -2)[..., : scores.shape[-2], :]
        return NM(self.n, self.m)._by_rank(scores.masked_fill_(~live, -torch.inf))

    def holds(self, mask: Tensor) -> bool:
        live = self._columns(mask).any(-1)
        return NM(self.n, self.m).holds(mask) and NM(_LIVE, self.m).holds(live)

    def _columns(self, stack: Tensor) -> Tensor:
        """(..., block row, reduction, v)."""
        return tiles(stack, max(1, min(self.v, stack.shape[-2])), 1, 0).squeeze(-1)
