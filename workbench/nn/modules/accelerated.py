"""The classes that `wb.sparsify` gives a layer whose weight already holds its zeros."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from workbench.nn.arguments import OpArgs
from workbench.nn.modes import is_exported
from workbench.nn.modules import attention, reclass
from workbench.nn.ops.config import LayerConfig
from workbench.nn.ops.layer import layer_product, sparse_linear
from workbench.nn.ops.stock import fits

_STOCK_CONFIG = LayerConfig()


class Accelerated(nn.Module):
    """Computes what the stock module would with the same weights, and skips the zeros."""

    _sparse: dict[str, LayerConfig]  # by the name of the weight

    def extra_repr(self) -> str:
        once = [config.backend for config in self._sparse.values() if config.cache.packs_once]
        notes = super().extra_repr(), *(f"packed once for {backend}" for backend in once[:1])
        return ", ".join(filter(None, notes))


class SparseLinear(Accelerated, nn.Linear):
    _stock_class = nn.Linear

    def forward(self, input: Tensor) -> Tensor:
        return sparse_linear(input, self.weight, self.bias, self._sparse["weight"])


class SparseConv1D(Accelerated):
    """For Hugging Face's linear layer, which stores its weight as (inputs, outputs)."""

    def forward(self: Any, x: Tensor) -> Tensor:
        if not (isinstance(x, Tensor) and x.ndim > 0 and x.shape[-1] == self.weight.shape[0]):
            return self._stock_class.forward(self, x)
        return sparse_linear(x, self.weight.T, self.bias, self._sparse["weight"])


class SparseConvolution(Accelerated):
    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = _convolve(self, input, weight, bias, self.output_padding)
        return self._stock_class._conv_forward(self, input, weight, bias) if y is None else y


class SparseTransposedConvolution(Accelerated):
    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        sizes = self.stride, self.padding, self.kernel_size, self.weight.ndim - 2, self.dilation
        extra = self._output_padding(input, output_size, *sizes)
        plain = self.padding_mode == "zeros"
        y = _convolve(self, input, self.weight, self.bias, extra) if plain else None
        return self._stock_class.forward(self, input, output_size) if y is None else y


def _convolve(
    layer: Any, x: Any, weight: Tensor, bias: Tensor | None, output_padding: Sequence[int]
) -> Tensor | None:
    """None for an input that is left to torch, so that any error is torch's own."""
    if is_exported():
        return None
    config = layer._sparse["weight"]
    args = convolution_args(layer, config, output_padding)
    unbatched = isinstance(x, Tensor) and x.layout == torch.strided and x.ndim == weight.ndim - 1
    x = x[None] if unbatched else x
    if not fits(x, weight, bias, args):
        return None
    y = layer_product(x, weight, bias, args, config)
    return y[0] if unbatched else y


def convolution_args(layer: Any, config: LayerConfig, output_padding: Sequence[int]) -> OpArgs:
    """Each padding is read from where the stock layer reads it."""
    if layer.padding_mode == "zeros" and not isinstance(layer.padding, str):
        before = after = tuple(layer.padding)
    else:
        amounts = layer._reversed_padding_repeated_twice
        before, after = tuple(amounts[-2::-2]), tuple(amounts[::-2])
    axes = tuple(layer.stride), tuple(layer.dilation), before, after, tuple(output_padding)
    return config.args(layer.transposed, layer.groups, layer.padding_mode, *axes)


class SparseAttention(Accelerated):
    def forward(
        self: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        inputs, masks = (query, key, value), (key_padding_mask, attn_mask)
        if is_exported() or not attention.takes(self, inputs, *masks, is_causal):
            rest = key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
            return self._stock_class.forward(self, *inputs, *rest)

        def project(name: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return sparse_linear(x, weight, bias, self._sparse.get(name, _STOCK_CONFIG))

        options = need_weights, average_attn_weights, is_causal
        return attention.attend(self, project, inputs, *masks, *options)


# For each stock class, ours, and the methods that must be the stock ones.
_OURS: dict[type, tuple[type, tuple[str, ...]]] = {
    nn.Linear: (SparseLinear, ("forward",)),
    nn.MultiheadAttention: (SparseAttention, ("forward",)),
    **dict.fromkeys(reclass.CONVOLUTIONS, (SparseConvolution, ("forward", "_conv_forward"))),
    **dict.fromkeys(reclass.TRANSPOSED_CONVOLUTIONS, (SparseTransposedConvolution, ("forward",))),
}


def _entry(cls: type) -> tuple[type, type, tuple[str, ...]] | None:
    for base in cls.__mro__:
        if base in _OURS:
            return base, *_OURS[base]
        if (base.__module__, base.__name__) == ("transformers.pytorch_utils", "Conv1D"):
            return base, SparseConv1D, ("forward",)
    return None


def host(module: nn.Module, parent: nn.Module | None, attribute: str) -> tuple[nn.Module, str]:
    """The module that multiplies by a weight, and its name for it."""
    if isinstance(parent, nn.MultiheadAttention) and parent.out_proj is module:
        return parent, f"out_proj.{attribute}"
    return module, attribute


def objection(module: nn.Module) -> str | None:
    """Why our products cannot stand in for a host's, if they cannot."""
    cls = reclass.stock_class(module)
    if cls is not type(module) and not isinstance(module, Accelerated):  # it prunes at run time
        return f"{type(module).__name__} has its own forward"
    if (entry := _entry(cls)) is None:
        return f"no kernel for {cls.__name__}"
    stock, _, methods = entry
    for name in methods:
        if name in vars(module) or getattr(cls, name) is not getattr(stock, name):
            return f"{cls.__name__} has its own forward"
    return None


def takes_backward_rule(module: nn.Module) -> bool:
    cls = reclass.stock_class(module)
    return (isinstance(module, nn.Linear) and not objection(module)) or any(
        issubclass(cls, stock) and cls._conv_forward is stock._conv_forward
        for stock in reclass.CONVOLUTIONS
    )


def accelerate(module: nn.Module, name: str, config: LayerConfig) -> None:
    entry = _entry(reclass.stock_class(module))
    assert entry is not None
    reclass.specialise(module, entry[1])
    vars(module)["_sparse"] = {**vars(module).get("_sparse", {}), name: config}


def decelerate(module: nn.Module, name: str | None = None) -> None:
    """One of its weights, or all."""
    if isinstance(module, Accelerated):
        module._sparse = {k: own for k, own in module._sparse.items() if name not in (None, k)}
        if not module._sparse:
            reclass.restore(module)
            del module._sparse


@contextlib.contextmanager
def as_stock(model: nn.Module) -> Iterator[None]:
    """For a while, every accelerated layer is a stock one, with the exact backward pass."""
    ours = {m: type(m) for m in model.modules() if isinstance(m, Accelerated)}
    try:
        for module in ours:
            reclass.restore(module)
        yield
    finally:
        for module, cls in ours.items():
            module.__class__ = cls
