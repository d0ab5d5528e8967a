"""Changes to a model that are all undone, unless they are committed."""

import contextlib
import copy
import operator
from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from workbench._internals.torch import parameter_table
from workbench.surgery.sizes import Size

# On a module that was shrunk: the names of the tensors and sizes that changed. Plain data, so that
# a pickle of the model needs none of our code.
MARK = "_shrunk"


class Edits(contextlib.ExitStack):
    """Tensors keep their identity, so ties, hooks and optimizers still refer to the live ones."""

    def commit(self) -> None:
        self.pop_all()

    def assign(self, table: MutableMapping[Any, Any], key: Any, value: Any) -> None:
        if key in table:
            self.callback(table.__setitem__, key, table[key])
        else:
            self.callback(table.pop, key)
        table[key] = value

    def replace(self, tensor: Tensor, values: Tensor, grad: Tensor | None = None) -> None:
        self.callback(_set_data, tensor, tensor.data, tensor.grad)
        _set_data(tensor, values, grad)

    def set_size(self, module: nn.Module, name: str, size: Size) -> None:
        if operator.attrgetter(name)(module) == size:
            return
        holder, _, key = name.rpartition(".")
        if holder:  # a config, which the module's siblings share
            self.assign(vars(module), holder, own := copy.copy(getattr(module, holder)))
            setattr(own, key, size)
        else:
            self.assign(vars(module), name, size)
        self.mark(module, name)

    def add_bias(self, module: nn.Module, values: Tensor) -> nn.Parameter:
        bias = nn.Parameter(values, requires_grad=module.get_parameter("weight").requires_grad)
        self.assign(parameter_table(module), "bias", bias)
        self.mark(module, "bias")
        return bias

    def mark(self, module: nn.Module, name: str) -> None:
        self.assign(vars(module), MARK, tuple(sorted({*vars(module).get(MARK, ()), name})))


def _set_data(tensor: Tensor, values: Tensor, grad: Tensor | None) -> None:
    tensor.grad = None
    if tensor.requires_grad and tensor.shape != values.shape:
        # A graph that someone still holds, as through last step's loss, keeps alive a gradient
        # accumulator that expects the old shape. torch drops it only when the dtype changes.
        other = torch.float32 if tensor.dtype == torch.float64 else torch.float64
        tensor.data = torch.empty(0, dtype=other, device=tensor.device)
    tensor.data = values
    tensor.grad = grad
