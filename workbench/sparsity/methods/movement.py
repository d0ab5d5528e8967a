"""Movement pruning: keep the weights that training moves away from zero.

Each weight has a score S, which starts at 0 and trains on the gradient g * W, passed straight
through the choice of the highest. A pruned weight keeps its value. Sanh et al. 2020.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.methods import LayerView, Method, Traits, require_number
from workbench.schedules import Cubic, Schedule


@dataclass(frozen=True)
class Movement(Method):
    """Trains a score for each weight while it fine-tunes, and prunes by those along a cubic ramp.

    Args:
        lr: Adam's learning rate for the scores.

    Example:
        >>> method = wb.methods.Movement(lr=0.003)
    """

    lr: float = 0.01

    name = "movement"
    straight_through = True

    def __post_init__(self) -> None:
        require_number("lr", self.lr)

    def traits(self) -> Traits:
        return Traits(reads_grad=False)

    def default_schedule(self) -> Schedule:
        return Cubic(refresh_every=1)

    def scores(self, layer: LayerView) -> Tensor:
        """Before the first step all scores would tie, so it is the magnitude."""
        return layer.state["scores"] if "scores" in layer.state else layer.weight.abs_()

    def before_step(self, layer: LayerView) -> None:
        if (grad := layer.grad) is None:
            return
        slope = grad.float() * layer.weight
        if "scores" not in layer.state:
            layer.state["scores"] = torch.zeros_like(slope)
        layer.learn("scores", slope, self.lr)
        layer.set_grad(grad.masked_fill_(~layer.mask, 0))
