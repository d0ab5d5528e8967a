"""The torch operators for a product on any sparse weight and for pruning, with their autograd.

The back end is looked up inside each operator, out of the compiler's sight, so the first call may
come from within `torch.compile(fullgraph=True)`. Where nothing is tracing, the same functions are
called directly, since the trip through the dispatcher costs as much as a small layer.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from workbench import backends
from workbench._errors import InputError
from workbench.backends.dense import dense_weight_gradient
from workbench.backends.masked import MaskedBackend
from workbench.backends.rules import PRUNED_TO
from workbench.nn._modes import is_traced, needs_plain_torch


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    """x: (tokens, in_features), of the weight's dtype."""
    if is_traced(x, weight):
        return _linear_op(x, weight, bias, backend)
    if _choose(backend, weight, len(x)) is backends.MASKED:
        return nn.functional.linear(x, weight, bias)
    return _EagerLinear.apply(x, weight, bias, backend)


def prune_straight_through(weight: Tensor, by_sign: bool, backend: str) -> Tensor:
    """`weight` pruned to 2:4t, with the gradient of the identity."""
    if needs_plain_torch(backend):
        fixed = weight.detach()
        return torch.where(
            backends.MASKED.choose(fixed, PRUNED_TO, by_sign), weight, weight - fixed
        )
    return (_prune_op if is_traced(weight) else _EagerPrune.apply)(weight, by_sign, backend)


def _fit(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if x.ndim != 2 or weight.ndim != 2 or x.shape[1] != weight.shape[1]:
        return False
    if bias is not None and bias.shape != weight.shape[:1]:
        return False
    return all(t is None or (t.dtype == x.dtype and t.device == x.device) for t in (weight, bias))


def _choose(backend: str, weight: Tensor, tokens: int) -> MaskedBackend:
    chosen = backends.resolve(backend, weight.device)
    slower = backend == "auto" and (
        chosen.why_slower(weight) or tokens < chosen.least_tokens(weight)
    )
    return backends.MASKED if slower or chosen.objection(weight) else chosen


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    """x: (tokens, in_features)."""
    if not _fit(x, weight, bias):
        raise InputError("sparse_linear needs matching shapes, dtypes and devices.")
    return _choose(backend, weight, len(x)).linear(x, weight, bias)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, ctx.backend = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight)


def _gradients(ctx: Any, dy: Tensor, product: Callable[..., Tensor]) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
    return (
        product(dy, weight.T, None, ctx.backend) if wants_x else None,
        dense_weight_gradient(dy, x) if wants_weight else None,
        dy.sum(0) if wants_bias else None,
        None,
    )


class _EagerLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        y = _linear(*inputs)
        _save(ctx, inputs, y)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        direct = not torch.is_grad_enabled() and not is_traced(grads[0])
        return _gradients(ctx, grads[0], _linear if direct else _linear_op)


def _prune(weight: Tensor, by_sign: bool, backend: str) -> Tensor:
    chosen = backends.resolve(backend, weight.device)
    pruned = chosen.pruned(weight, PRUNED_TO, by_sign)
    chosen.vouch(pruned)
    return pruned


class _EagerPrune(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        return _prune(*inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return grads[0], None, None


_linear_op = torch.library.custom_op("workbench::sparse_linear", _linear, mutates_args=())
_linear_op.register_fake(lambda x, weight, bias, backend: x.new_empty(x.shape[0], weight.shape[0]))
_linear_op.register_autograd(lambda ctx, dy: _gradients(ctx, dy, _linear_op), setup_context=_save)

_prune_op = torch.library.custom_op("workbench::prune_2to4t", _prune, mutates_args=())
_prune_op.register_fake(lambda weight, by_sign, backend: weight.new_empty(weight.shape))
_prune_op.register_autograd(_EagerPrune.backward)
