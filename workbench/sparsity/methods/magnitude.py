"""Prune once, keeping the largest magnitudes, then hold the mask.

Han et al. 2015; for N:M, Mishra et al. 2021.
"""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from workbench._errors import require_choice
from workbench.sparsity.layer import Layer, Score
from workbench.sparsity.methods.method import Method


@dataclass(frozen=True)
class Magnitude(Method):
    """`score` may be a function from the weight, as (..., outputs, reduction), to its scores."""

    score: str | Score = "magnitude"

    name: ClassVar[str] = "magnitude"

    def __post_init__(self) -> None:
        if not callable(self.score):
            require_choice("score", self.score, ["magnitude"])

    def _first_mask(self, layer: Layer) -> Tensor:
        mask = layer.best_mask(self.score if callable(self.score) else None)
        # What was pruned earlier stays pruned. But a layer that starts as all zeros has to learn.
        alive = layer.dense() != 0
        return mask & alive if layer.whole(alive).any() else mask
