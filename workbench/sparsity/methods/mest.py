"""MEST: drop the live weights with the least |w| + lambda |g|, and grow as many at random.

The share that moves halves at 9/16 of the run, and is zero from 3/4. Under the soft bound (EM&S),
the mask grows beyond its budget, and the next refresh prunes it back. Yuan et al. 2021.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

import workbench as wb
from workbench.methods import (
    Layers,
    LayerView,
    Method,
    Traits,
    demoted,
    require_number,
    require_type,
)
from workbench.patterns import Pattern
from workbench.schedules import Constant, Schedule

_HALVED, _STOPPED = 90 / 160, 120 / 160


@dataclass(frozen=True)
class MEST(Method):
    """Drops weights by their magnitude and their gradient's, and grows as many at random.

    Args:
        drop_fraction: The share of the kept weights that moves at first.
        gradient_weight: Lambda, the factor on the gradient's magnitude.
        soft: Grow first and prune afterwards, so that the mask is denser until 3/4 of the run.

    Example:
        >>> method = wb.methods.MEST(drop_fraction=0.5, soft=True)
    """

    drop_fraction: float = 0.2
    gradient_weight: float = 0.01
    soft: bool = False

    name = "mest"

    def __post_init__(self) -> None:
        require_number("drop_fraction", self.drop_fraction, 0, 1)
        require_number("gradient_weight", self.gradient_weight)
        require_type("soft", self.soft, bool, "true or false")

    def traits(self) -> Traits:
        return Traits(needs_optimizer=True, reads_grad=bool(self.gradient_weight))

    def default_schedule(self) -> Schedule:
        return Constant(refresh_every=5 / 160)

    def objection(self, pattern: Pattern) -> str | None:
        fits = hasattr(pattern, "at") or not self.soft
        return None if fits else "room to grow, as under 'unstructured', or else soft=False"

    def setup(self, layers: Layers) -> None:
        if (total := layers.timeline.total) is None:
            raise wb.InputError(f"method {self.name!r} follows the run's length: give total_steps.")
        closing = (step for step in range(total + 1) if step >= _STOPPED * total)
        if self.soft and not any(map(layers.timeline.refreshes, closing)):
            raise wb.InputError(
                "soft=True needs a refresh in the last quarter of the run, to reach its target. "
                "Use the method's own schedule."
            )

    def scores(self, layer: LayerView) -> Tensor:
        if layer.step == 0:
            return layer.random()
        worth = layer.weight.abs_()
        if self.gradient_weight and (grad := layer.grad) is not None:
            worth += self.gradient_weight * grad.abs_()
        return demoted(worth, layer.mask)

    def update(self, layer: LayerView) -> Tensor:
        worth, done = self.scores(layer), layer.step / (layer.total_steps or 1)
        mask = layer.choose(worth)
        if layer.first or done >= _STOPPED or not layer.timeline.refreshes(layer.step):
            return mask
        fraction = self.drop_fraction / (2 if done >= _HALVED else 1)
        count, elsewhere = int(torch.count_nonzero(mask)), demoted(layer.random(), ~layer.mask)
        if self.soft:
            return layer.grow(mask, elsewhere, min(round(count * (1 + fraction)), mask.numel()))
        return layer.grow(layer.drop(mask, worth, fraction), elsewhere, count)
