"""The classes that `wb.sparsify` gives a layer whose weight already holds its zeros."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from workbench.nn import _layer_ops, _reclass
from workbench.nn._backward import BackwardRule, under_rule
from workbench.nn._functional import sparse_convolution, sparse_linear
from workbench.nn._link import UNLINKED, Link
from workbench.nn._slicing import Slicing
from workbench.nn._spec import Spec, make_spec


class Accelerated(nn.Module):
    """Computes what the stock module would with the same weight, and skips the zeros."""

    _sparse_backend: str
    _sparse_rule: str
    _sparse_backward: BackwardRule | None = None
    _sparse_slicing: Slicing | None = None
    _sparse_link: Link = UNLINKED

    def _sparse_spec(self, *geometry: Any) -> Spec:
        return make_spec(self._sparse_backend, self._sparse_rule, self._sparse_slicing, *geometry)


class SparseLinear(Accelerated, nn.Linear):
    _stock_class = nn.Linear

    def forward(self, input: Tensor) -> Tensor:
        if self._sparse_backward is None or not torch.is_grad_enabled():
            return self._product(input, self.weight)
        spec = self._sparse_spec()
        return under_rule(self._sparse_backward, self._product, spec, input, self.weight)

    def _product(self, x: Tensor, weight: Tensor) -> Tensor:
        chosen = self._sparse_backend, self._sparse_rule, self._sparse_slicing, self._sparse_link
        return sparse_linear(x, weight, self.bias, *chosen)


class SparseConvolution(Accelerated):
    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        spec = self._sparse_spec(*geometry(self))
        x = input[None] if (unbatched := _is_unbatched(input, weight)) else input
        if not _layer_ops.fit(x, weight, bias, spec):  # so that the error is torch's own
            return self._stock_class._conv_forward(self, input, weight, bias)

        def product(x: Tensor, weight: Tensor) -> Tensor:
            return sparse_convolution(x, weight, bias, spec, self._sparse_link)

        if self._sparse_backward is None or not torch.is_grad_enabled():
            y = product(x, weight)
        else:
            y = under_rule(self._sparse_backward, product, spec, x, weight)
        return y[0] if unbatched else y


class SparseTransposedConvolution(Accelerated):
    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        weight = self.weight
        sizes = self.stride, self.padding, self.kernel_size, weight.ndim - 2, self.dilation
        extra = tuple(self._output_padding(input, output_size, *sizes))
        spec = self._sparse_spec(*geometry(self)[:-1], extra)
        x = input[None] if (unbatched := _is_unbatched(input, weight)) else input
        if self.padding_mode != "zeros" or not _layer_ops.fit(x, weight, self.bias, spec):
            return self._stock_class.forward(self, input, output_size)
        y = sparse_convolution(x, weight, self.bias, spec, self._sparse_link)
        return y[0] if unbatched else y


RuledConvolution = SparseConvolution  # its name in older pickles


def _is_unbatched(x: Any, weight: Tensor) -> bool:
    return isinstance(x, Tensor) and x.layout == torch.strided and x.ndim == weight.ndim - 1


def geometry(layer: Any) -> tuple[Any, ...]:
    """A convolution's part of a Spec. Each padding is read from where the stock layer reads it."""
    if layer.padding_mode == "zeros" and not isinstance(layer.padding, str):
        before = after = tuple(layer.padding)
    else:
        amounts = layer._reversed_padding_repeated_twice
        before, after = tuple(amounts[-2::-2]), tuple(amounts[::-2])
    axes = tuple(layer.stride), tuple(layer.dilation), before, after, tuple(layer.output_padding)
    return layer.transposed, layer.groups, layer.padding_mode, *axes


def objection(module: nn.Module, parent: nn.Module | None) -> str | None:
    """Why our products cannot stand in for this module's, if they cannot."""
    cls = _reclass.stock_class(module)
    if cls is not type(module) and not isinstance(module, Accelerated):  # it prunes at run time
        return f"{type(module).__name__} has its own forward"
    for stock in (*_reclass.CONVOLUTIONS, *_reclass.TRANSPOSED_CONVOLUTIONS):
        if issubclass(cls, stock):
            own = cls.forward is not stock.forward or "forward" in vars(module)
            if own or cls._conv_forward is not stock._conv_forward:
                return f"{cls.__name__} has its own forward"
            return None
    return _reclass.objection(module, parent)


def takes_backward_rule(module: nn.Module, parent: nn.Module | None) -> bool:
    cls = _reclass.stock_class(module)
    return (isinstance(module, nn.Linear) and not objection(module, parent)) or any(
        issubclass(cls, stock) and cls._conv_forward is stock._conv_forward
        for stock in _reclass.CONVOLUTIONS
    )


def accelerate(
    module: nn.Module,
    backend: str,
    rule: str,
    backward: BackwardRule | None = None,
    slicing: Slicing | None = None,
    link: Link = UNLINKED,
) -> None:
    if isinstance(module, nn.Linear):
        _reclass.specialise(module, SparseLinear)
    else:
        ours = SparseTransposedConvolution if module.transposed else SparseConvolution
        _reclass.specialise(module, ours)
    vars(module).update(zip(_SETTINGS, (backend, rule, backward, slicing, link), strict=True))


_SETTINGS = tuple(f"_sparse_{name}" for name in ("backend", "rule", "backward", "slicing", "link"))


def decelerate(module: nn.Module) -> None:
    if isinstance(module, Accelerated):
        _reclass.restore(module)
        for name in _SETTINGS:
            vars(module).pop(name, None)


@contextlib.contextmanager
def as_stock(model: nn.Module) -> Iterator[None]:
    """For a while, every accelerated layer is a stock one, with the exact backward pass."""
    ours = {m: type(m) for m in model.modules() if isinstance(m, Accelerated)}
    try:
        for module in ours:
            _reclass.restore(module)
        yield
    finally:
        for module, cls in ours.items():
            module.__class__ = cls
