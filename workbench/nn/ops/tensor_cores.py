"""The two torch operators for tensor cores, with their autograd.

The forward prunes and packs W and W^T at once, and hands W^T to the backward in `kept`. As in
traced.py, the back end is chosen inside the operator, and only tracing uses the dispatcher.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from workbench._errors import InputError
from workbench.backends import rules
from workbench.backends.cuda import choice, reuse
from workbench.backends.cuda.products import Stock, new_kept
from workbench.backends.cuda.tensor_cores import Products
from workbench.nn.modes import is_traced
from workbench.nn.ops.prune import prune_straight_through


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, rule: str, backend: str) -> Tensor:
    """x: (tokens, in_features). x and the bias are cast for autocast."""
    # Pruning is fused with packing, which casts an fp32 weight after ranking it.
    weight = weight if weight.dtype == x.dtype else weight.float()
    training = torch.is_grad_enabled()
    if is_traced(x, weight):
        return _forward_op(x, weight, bias, rule, backend, training)[0]
    if rule not in rules.PRUNING and isinstance(_choose(x, weight, rule, backend, training), Stock):
        return nn.functional.linear(x, weight, bias)
    return _EagerLinear.apply(x, weight, bias, rule, backend, training)


def _choose(x: Tensor, weight: Tensor, rule: str, backend: str, training: bool) -> Products:
    return choice.for_device(weight.device).products(backend, x, weight, rule, training)


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, rule: str, backend: str, training: bool
) -> tuple[Tensor, Tensor]:
    kept = _new_kept(weight, rule, training)
    _require_fit(x, weight, bias, weight.shape[-1])
    products = _choose(x, weight, rule, backend, training)
    return products.forward(x, weight, bias, rule, kept if training else None), kept


def _input_gradient(dy: Tensor, weight: Tensor, kept: Tensor, rule: str, backend: str) -> Tensor:
    _require_fit(dy, weight, None, weight.shape[0])
    # Only the size and dtype of x go into a choice that has been made, and dy has the same.
    return _choose(dy, weight, rule, backend, True).input_gradient(dy, weight, rule, kept)


def _new_kept(weight: Tensor, rule: str, training: bool) -> Tensor:
    return new_kept(weight, rule if training else rules.HELD)


def _require_fit(x: Tensor, weight: Tensor, bias: Tensor | None, features: int) -> None:
    """A traced program may be run on other tensors than it was made for."""
    fits = x.ndim == weight.ndim == 2 and x.shape[1] == features and x.numel() and weight.numel()
    fits = fits and x.device == weight.device and weight.dtype in (x.dtype, torch.float32)
    if bias is not None:
        fits = fits and (bias.shape, bias.dtype, bias.device) == ((len(weight),), x.dtype, x.device)
    if not fits:
        raise InputError("tensor_core_linear needs matching shapes, dtypes and devices.")


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, _, ctx.rule, ctx.backend, ctx.training = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight, output[1])


def _gradients(ctx: Any, dy: Tensor, product: Callable[..., Tensor]) -> tuple[Tensor | None, ...]:
    x, weight, kept = ctx.saved_tensors
    wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
    dx = None
    if wants_x and ctx.training and not torch.is_grad_enabled():
        dx = product(dy, weight, kept, ctx.rule, ctx.backend)
    elif wants_x:  # this pass is itself to be differentiated, or the forward kept nothing
        effective = weight
        if ctx.rule in rules.PRUNING:
            effective = prune_straight_through(weight, ctx.rule, ctx.backend)
        dx = dy @ effective.to(dy.dtype)
    dweight = (dy.T @ x).to(weight.dtype) if wants_weight else None
    return dx, dweight, dy.sum(0) if wants_bias else None, None, None, None


class _EagerLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, weight, bias, rule, backend, training = inputs
        gpu = choice.for_device(weight.device).gpu
        at_hand = rule not in rules.PRUNING and reuse.covers(gpu, weight)  # W^T, for the backward
        kept = _new_kept(weight, rule, training and not at_hand)
        products = _choose(x, weight, rule, backend, training)
        y = products.forward(x, weight, bias, rule, kept if training else None)
        _save(ctx, inputs, (y, kept))
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, grads[0], _backward_op if is_traced(grads[0]) else _input_gradient)


def _fake_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, rule: str, backend: str, training: bool
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], weight.shape[0]), _new_kept(weight, rule, training)


def _save_traced(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)  # or `kept` would be given a gradient of zeros
    _save(ctx, inputs, output)


_forward_op = torch.library.custom_op("workbench::tensor_core_linear", _forward, mutates_args=())
_forward_op.register_fake(_fake_forward)
_forward_op.register_autograd(
    lambda ctx, dy, _: (None,) * 6 if dy is None else _gradients(ctx, dy, _backward_op),
    setup_context=_save_traced,
)

_backward_op: Any = torch.library.custom_op(
    "workbench::tensor_core_input_gradient", _input_gradient, mutates_args=()
)
_backward_op.register_fake(lambda dy, weight, *_: dy.new_empty(dy.shape[0], weight.shape[1]))
