"""Which parameters of each kind of layer can be pruned, and how each is seen as a matrix.

A layout turns a tensor of the parameter's shape into a view of shape (..., outputs, reduction).
Subclasses inherit their base class's entry.
"""

import functools
from collections.abc import Callable

from torch import Tensor, nn

Layout = Callable[[Tensor], Tensor]


def layouts(module: nn.Module) -> dict[str, Layout]:
    """The module's own prunable weights, by attribute name."""
    own = [name for name, _ in module.named_parameters(recurse=False)]
    if isinstance(module, nn.Linear):
        return {"weight": _as_stored}
    if isinstance(module, nn.modules.conv._ConvNd):
        return {"weight": functools.partial(_convolution, module.groups, module.transposed)}
    if isinstance(module, nn.MultiheadAttention):
        return {name: _as_stored for name in own if name.endswith("proj_weight")}
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return {name: _as_stored for name in own if name.startswith("weight_")}
    if any(cls.__name__ == "Conv1D" for cls in type(module).__mro__) and "weight" in own:
        return {"weight": Tensor.t}  # Hugging Face's GPT-2 stores (in, out)
    return {}


def _as_stored(weight: Tensor) -> Tensor:
    return weight


def _convolution(groups: int, transposed: bool, weight: Tensor) -> Tensor:
    """One (output channels, input channels) matrix for each group and kernel position."""
    return weight.unflatten(0, (groups, -1)).movedim((1, 2), (-1, -2) if transposed else (-2, -1))
