"""STR: each layer computes with sign(W) relu(|W| - sigmoid(s)), and trains s with its weights.

The gradient is the true one. Weight decay on W and s sets the sparsity, so there is no target.
Kusupati et al. 2020.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import SGD, Adam

import workbench as wb
from workbench.methods import Layers, LayerView, Method, Traits, require_number
from workbench.patterns import Pattern, Unstructured


@dataclass(frozen=True)
class STR(Method):
    """Learns a threshold for each layer, and so finds its own sparsity. Give it no `sparsity`.

    Args:
        initial: The first value of s. The paper's -3200 suits 100 epochs of ImageNet.
        decay: The weight decay on s, which raises the threshold. By default, the layer's own.

    Example:
        >>> model = nn.Linear(64, 64)
        >>> optimizer = torch.optim.SGD(model.parameters(), weight_decay=1e-3)
        >>> sparsifier = wb.sparsify(model, optimizer, wb.methods.STR(-4.0), "unstructured")
    """

    initial: float = -5.0
    decay: float | None = None

    name = "str"
    straight_through = True

    def __post_init__(self) -> None:
        require_number("initial", self.initial, -1e6, 0)
        require_number("decay", self.decay or 0)

    def traits(self) -> Traits:
        return Traits(finds_sparsity=True, reads_grad=False)

    def objection(self, pattern: Pattern) -> str | None:
        return None if isinstance(pattern, Unstructured) else "pattern 'unstructured'"

    def setup(self, layers: Layers) -> None:
        if layers.timeline.gradual:
            raise wb.InputError(f"method {self.name!r} has no target to ramp to. Use 'constant'.")
        for layer in layers:
            if not isinstance(layer.optimizer, SGD | Adam):
                raise wb.InputError(
                    f"method {self.name!r} trains its thresholds with SGD, Adam or AdamW, and "
                    f"{layer.name} is updated by {type(layer.optimizer).__name__}."
                )

    def _threshold(self, layer: LayerView, like: Tensor) -> Tensor:
        if "logit" not in layer.state:
            layer.state["logit"] = torch.tensor(float(self.initial), device=like.device)
        return layer.state["logit"].sigmoid()

    def update(self, layer: LayerView) -> Tensor:
        size = layer.weight.abs_()
        return size > self._threshold(layer, size)

    def effective(self, layer: LayerView) -> Tensor:
        weight = layer.weight
        shrunk = (weight.abs() - self._threshold(layer, weight)).relu_().copysign_(weight)
        return shrunk.masked_fill_(~layer.mask, 0)

    def before_step(self, layer: LayerView) -> None:
        if layer.first or (grad := layer.grad) is None:
            return
        layer.set_grad(grad.masked_fill_(~layer.mask, 0))
        threshold = self._threshold(layer, grad)
        by_threshold = -(grad * layer.weight.sign()).sum(dtype=torch.float32)
        options = {} if self.decay is None else {"weight_decay": self.decay}
        layer.learn("logit", by_threshold * threshold * (1 - threshold), **options)
