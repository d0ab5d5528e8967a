"""SLoPe: a fixed random N:M mask, with the weight pruned again along its outputs for the input
gradient. A low-rank adapter may join for the last steps. Mozaffari et al. 2025.

The parameter always holds the effective weight, so with the adapter it holds W + L R, and is dense.
"""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

import workbench as wb
from workbench.methods import (
    Backward,
    Layers,
    LayerView,
    Static,
    Traits,
    from_rows,
    require_duration,
    require_int,
    require_type,
    rows,
)
from workbench.patterns import NM, Pattern


@dataclass(frozen=True)
class SLoPe(Static):
    """Holds a random N:M mask, with an input gradient that is N:M too.

    Args:
        adapter_rank: If not 0, an adapter of this rank trains at the end: by Adam, at the layer's
            own learning rate, and with the exact input gradient.
        adapter_steps: For how long it does.
        mvue: As for `STE`.

    Example:
        >>> method = wb.methods.SLoPe(adapter_rank=16)
    """

    mvue: bool = field(default=False, kw_only=True)
    adapter_rank: int = 0
    adapter_steps: float = 0.01

    name = "slope"

    def __post_init__(self) -> None:
        require_type("mvue", self.mvue, bool, "true or false")
        require_int("adapter_rank", self.adapter_rank, least=0)
        require_duration("adapter_steps", self.adapter_steps)

    def traits(self) -> Traits:
        leak = "its low-rank adapter is added in"
        return replace(super().traits(), reads_grad=False, needs_optimizer=True, leak=leak)

    def objection(self, pattern: Pattern) -> str | None:
        needed = "an N:M pattern, to prune again along the outputs"
        return None if isinstance(pattern, NM) else needed

    def setup(self, layers: Layers) -> None:
        if self.adapter_rank and (layers.timeline.total is None or layers.timeline.end is not None):
            raise wb.InputError(
                "the adapter closes the run: give total_steps, and no dense finish."
            )

    def backward(self, layer: LayerView) -> Backward:
        return Backward(prune_outputs="adapter" not in layer.state, mvue=self.mvue)

    def needs_grad(self, layer: LayerView) -> bool:
        if not (self.adapter_rank and layer.total_steps) or layer.first:
            return False
        last = layer.timeline.steps("adapter_steps", self.adapter_steps)
        return layer.step >= layer.total_steps - last

    def after_step(self, layer: LayerView) -> None:
        if layer.first or (grad := layer.grad) is None:
            return
        grad = rows(grad).float()
        if "adapter" not in layer.state:
            right = torch.randn(self.adapter_rank, grad.shape[1], generator=layer.generator)
            left = grad.new_zeros(len(grad), self.adapter_rank)
            layer.state["adapter"] = [left, right.to(grad) / math.sqrt(grad.shape[1])]
        left, right = layer.state["adapter"]
        layer.learn("adapter", [grad @ right.T, left.T @ grad], float(layer.param_group["lr"]))

    def effective(self, layer: LayerView) -> Tensor | None:
        if "adapter" not in layer.state:
            return None
        weight = layer.weight
        return weight + from_rows(torch.mm(*layer.state["adapter"]), layer.shape).to(weight)
