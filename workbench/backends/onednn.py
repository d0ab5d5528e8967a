"""Dense linear layers on oneDNN, as a rival to time against.

torch gives an fp32 product to MKL, which is not tuned for AMD's processors. It ships oneDNN too.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from workbench._internals.torch import has_onednn_linear, onednn_linear, onednn_packed

is_available, product = has_onednn_linear, onednn_linear


def packed_product(layer: nn.Linear, tokens: int) -> Callable[[Tensor], Tensor]:
    """A frozen layer, whose weight oneDNN lays out once."""
    weight = onednn_packed(layer.weight, tokens)
    return lambda x: product(x, weight, layer.bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight, bias).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), dy, wanted = ctx.saved_tensors, grads[0], ctx.needs_input_grad
        dx = product(dy, weight.T, None) if wanted[0] else None
        if not any(wanted[1:]):
            return dx, None, None
        slopes, inputs = (own.reshape(-1, own.shape[-1]).to_mkldnn() for own in (dy, x))
        dweight, dbias = torch.mkldnn_linear_backward_weights(slopes, inputs, weight, wanted[2])
        return dx, dweight, dbias if wanted[2] else None


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    if input.ndim < 2 or input.is_nested or not input.numel():
        return nn.Linear.forward(layer, input)
    return _Linear.apply(input, layer.weight, layer.bias)


def move_to_onednn(model: nn.Module) -> int:
    """Changes the model's plain fp32 `Linear` layers in place, and returns their number."""
    layers = [m for m in model.modules() if type(m) is nn.Linear and "forward" not in vars(m)]
    layers = [layer for layer in layers if layer.weight.dtype == torch.float32]
    for layer in layers:
        vars(layer)["forward"] = functools.partial(_forward, layer)
    return len(layers)
