"""GraNet: gradual magnitude pruning, with a round of RigL's dropping and growing at each refresh.

The share that is dropped falls along a cosine over the whole run. Liu et al. 2021.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import workbench as wb
from workbench.methods import Layers, LayerView, Method, Traits, demoted, require_number
from workbench.schedules import Cubic, Schedule


@dataclass(frozen=True)
class GraNet(Method):
    """Prunes gradually, while it keeps moving weights to where the gradient is largest.

    Args:
        drop_fraction: The share of the live weights that moves at the start of the run.
        last_drop_fraction: That share at its end.

    Example:
        >>> method = wb.methods.GraNet(drop_fraction=0.3)
    """

    drop_fraction: float = 0.5
    last_drop_fraction: float = 0.005

    name = "granet"

    def __post_init__(self) -> None:
        require_number("drop_fraction", self.drop_fraction, 0, 1)
        require_number("last_drop_fraction", self.last_drop_fraction, 0, 1)

    def traits(self) -> Traits:
        return Traits(needs_optimizer=True)

    def default_schedule(self) -> Schedule:
        return Cubic(end=0.6875, refresh_every="auto")

    def default_allocation(self) -> str:
        return "global"

    def setup(self, layers: Layers) -> None:
        if layers.timeline.total is None:
            raise wb.InputError(f"method {self.name!r} follows the run's length: give total_steps.")

    def scores(self, layer: LayerView) -> Tensor:
        return demoted(layer.weight.abs_(), layer.mask) if layer.step else layer.random()

    def update_all(self, layers: Layers) -> Iterable[tuple[LayerView, Any]]:
        if any(layer.resized for layer in layers):  # otherwise each layer keeps its count
            layers.allocate(self.scores)
        return ((layer, self.update(layer)) for layer in layers)

    def update(self, layer: LayerView) -> Tensor:
        mask = layer.choose(self.scores(layer)) if layer.resized else layer.mask
        done = layer.step / (layer.total_steps or 1)
        # What grew at the very end would never be trained.
        if done >= 1 or not layer.timeline.refreshes(layer.step) or (grad := layer.grad) is None:
            return mask
        first, last = self.drop_fraction, self.last_drop_fraction
        fraction = last + (first - last) * (1 + math.cos(math.pi * done)) / 2
        survivors = layer.drop(mask, layer.weight.abs_(), fraction)
        return layer.grow(survivors, grad.abs_(), int(torch.count_nonzero(mask)))
