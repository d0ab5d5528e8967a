"""Top-KAST: compute with the largest weights, A, and train a wider set of the largest, B.

A penalty of w^2 / 2 on A, and of w^2 / 2D on the rest of B, where D is the density, keeps the set
from settling too soon. Jayakumar et al. 2020.
"""

import math
from dataclasses import dataclass

import torch

from workbench.methods import Layers, LayerView, Method, require_number, top


@dataclass(frozen=True)
class TopKAST(Method):
    """Keeps the largest weights, and gives the gradient only to them and the next largest.

    Args:
        explore: The share of a layer's weights that trains behind the mask.
        decay: The factor on the penalty.

    Example:
        >>> method = wb.methods.TopKAST(explore=0.1)
    """

    explore: float = 0.3
    decay: float = 1e-4

    name = "top_kast"
    straight_through = True

    def __post_init__(self) -> None:
        require_number("explore", self.explore, 0, 1)
        require_number("decay", self.decay)

    def after_update(self, layers: Layers, changed: bool) -> None:
        for layer in layers if changed and not layers[0].first else ():
            mask = layer.mask
            count = int(torch.count_nonzero(mask)) + round(self.explore * mask.numel())
            ranked = layer.weight.abs_().masked_fill_(mask, math.inf)
            layer.state["trained"] = top(ranked.flatten(), count).view(layer.shape)

    def before_step(self, layer: LayerView) -> None:
        if layer.first or (grad := layer.grad) is None:
            return
        weight, density = layer.weight, (1 - layer.pattern.sparsity) or 1
        grad += self.decay * torch.where(layer.mask, weight, weight / density)
        layer.set_grad(grad.masked_fill_(~layer.state["trained"], 0))
