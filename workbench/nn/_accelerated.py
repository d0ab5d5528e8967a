"""The classes that `wb.sparsify` gives a layer whose weight already holds its zeros."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from workbench.nn import _reclass
from workbench.nn._backward import BackwardRule, ConvolutionGradients, LinearGradients, under_rule
from workbench.nn._functional import sparse_linear

_CONVOLUTIONS = {3: torch.conv1d, 4: torch.conv2d, 5: torch.conv3d}  # by the weight's dimensions


class SparseLinear(nn.Linear):
    """Computes what `nn.Linear` would with the same weight, and skips the zeros."""

    _stock_class = nn.Linear
    _sparse_backend: str
    _sparse_rule: str
    _sparse_backward: BackwardRule | None = None

    def forward(self, input: Tensor) -> Tensor:
        if self._sparse_backward is None or not torch.is_grad_enabled():
            return self._product(input, self.weight)
        gradients = LinearGradients(self._sparse_backend)
        return under_rule(self._sparse_backward, self._product, gradients, input, self.weight)

    def _product(self, x: Tensor, weight: Tensor) -> Tensor:
        return sparse_linear(x, weight, self.bias, self._sparse_backend, self._sparse_rule)


class RuledConvolution(nn.Module):
    """A stock convolution with a method's backward rule."""

    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not torch.is_grad_enabled() or input.ndim not in (weight.ndim, weight.ndim - 1):
            return self._stock_class._conv_forward(self, input, weight, bias)
        if input.ndim < weight.ndim:
            return self._conv_forward(input[None], weight, bias)[0]

        def product(x: Tensor, w: Tensor) -> Tensor:
            return _CONVOLUTIONS[w.ndim](x, w, bias, self.stride, 0, self.dilation, self.groups)

        mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
        padded = nn.functional.pad(input, self._reversed_padding_repeated_twice, mode)
        gradients = ConvolutionGradients(self.stride, self.dilation, self.groups)
        return under_rule(self._sparse_backward, product, gradients, padded, weight)


def takes_backward_rule(module: nn.Module, parent: nn.Module | None) -> bool:
    cls = _reclass.stock_class(module)
    return not _reclass.objection(module, parent) or any(
        issubclass(cls, stock) and cls._conv_forward is stock._conv_forward
        for stock in (nn.Conv1d, nn.Conv2d, nn.Conv3d)
    )


def accelerate(
    module: nn.Module, backend: str, rule: str, backward: BackwardRule | None = None
) -> None:
    _reclass.specialise(module, SparseLinear if isinstance(module, nn.Linear) else RuledConvolution)
    vars(module).update(_sparse_backend=backend, _sparse_rule=rule, _sparse_backward=backward)


def decelerate(module: nn.Module) -> None:
    if isinstance(module, SparseLinear | RuledConvolution):
        _reclass.restore(module)
        for name in ("_sparse_backend", "_sparse_rule", "_sparse_backward"):
            vars(module).pop(name, None)


@contextlib.contextmanager
def as_stock(model: nn.Module) -> Iterator[None]:
    """For a while, every accelerated layer is a stock one, with the exact backward pass."""
    ours = {m: type(m) for m in model.modules() if isinstance(m, SparseLinear | RuledConvolution)}
    try:
        for module in ours:
            _reclass.restore(module)
        yield
    finally:
        for module, cls in ours.items():
            module.__class__ = cls
