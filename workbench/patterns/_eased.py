"""A pattern on the way to its full sparsity, as a gradual schedule needs it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.patterns._protocol import Pattern, is_adjustable
from workbench.patterns._ranking import kept_count, top


def eased(pattern: Pattern, share: float) -> Pattern:
    """The pattern with only `share` of its sparsity."""
    if share == 1:
        return pattern
    sparsity = share * pattern.sparsity
    return pattern.at(sparsity) if is_adjustable(pattern) else Partial(pattern, sparsity)


@dataclass(frozen=True)
class Partial:
    """Removes only the lowest scores among the weights that `full` would remove."""

    full: Pattern
    sparsity: float

    def __str__(self) -> str:
        return f"{self.full}, {self.sparsity:.0%} sparse so far"

    def objection(self, outputs: int, reduction: int) -> str | None:
        return self.full.objection(outputs, reduction)

    def choose(self, scores: Tensor) -> Tensor:
        mask = self.full.choose(scores)
        doomed = ~mask
        spared = kept_count(mask.numel(), self.sparsity) - int(torch.count_nonzero(mask))
        return mask.masked_scatter(doomed, top(scores[doomed], spared))

    def holds(self, mask: Tensor) -> bool:
        return True
