"""Backward passes that a method prescribes in place of the exact one, alike on every back end.

The layer computes its product with the affected operands detached. To that it adds zeros, whose
backward gives those operands their gradients.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workbench.backends import rules
from workbench.nn._layer_ops import gradients
from workbench.nn._modes import autocast
from workbench.nn._mvue import mvue, next_seed
from workbench.nn._spec import Spec


@dataclass
class BackwardRule:
    mask: Tensor | None = None  # the input gradient sees only these weights
    seed: Tensor | None = None  # the weight gradient uses MVUE; a CPU scalar that each call raises


def under_rule(
    rule: BackwardRule,
    product: Callable[[Tensor, Tensor], Tensor],
    spec: Spec,
    x: Tensor,
    weight: Tensor,
) -> Tensor:
    """`product(x, weight)`, differentiated as `rule` says."""
    mask = rule.mask.to(weight.device) if rule.mask is not None and x.requires_grad else None
    seed = next_seed(rule.seed) if rule.seed is not None and weight.requires_grad else None
    y = product(x if mask is None else x.detach(), weight if seed is None else weight.detach())
    if mask is None and seed is None:
        return y
    x, weight = x.detach() if mask is None else x, weight.detach() if seed is None else weight
    return y + _Zeros.apply(autocast(x), autocast(weight), mask, seed, spec, y.shape)


class _Zeros(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, weight, ctx.mask, ctx.seed, ctx.spec, shape = inputs
        ctx.save_for_backward(x, weight)
        return x.new_zeros(()).expand(shape)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (given, weight), dy, dx, dweight = ctx.saved_tensors, grads[0], None, None
        x = given
        if weight.ndim == 2:
            x, dy = x.reshape(-1, x.shape[-1]), dy.reshape(-1, dy.shape[-1])
        # The second mask need not be 2:4 as it lies, which tensor cores would need.
        spec = Spec(ctx.spec.backend, rules.HELD, *ctx.spec[2:])
        if ctx.mask is not None:
            dx = gradients(dy, x, torch.where(ctx.mask, weight, 0), spec, None, (True, False))[0]
            dx = dx.reshape(given.shape)
        if ctx.seed is not None:
            tokens = dy.movedim(1, -1)
            estimated = mvue(tokens.flatten(0, -2), ctx.seed).view(tokens.shape).movedim(-1, 1)
            dweight = gradients(estimated, x, weight, spec, None, (False, True))[1]
        return dx, dweight, None, None, None, None
