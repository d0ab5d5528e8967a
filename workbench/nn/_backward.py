"""Backward passes that a method prescribes in place of the exact one, alike on every back end.

The layer computes its product with the affected operands detached. To that it adds zeros, whose
backward gives those operands their gradients.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workbench import backends
from workbench.nn._modes import autocast
from workbench.nn._mvue import mvue, next_seed
from workbench.nn._ops import linear, weight_gradient


@dataclass
class BackwardRule:
    mask: Tensor | None = None  # the input gradient sees only these weights
    seed: Tensor | None = None  # the weight gradient uses MVUE; a CPU scalar that each call raises


@dataclass(frozen=True)
class LinearGradients:
    backend: str

    def of_input(self, dy: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        # On a GPU the transpose would have to be 2:4 as it lies, and it need not be.
        if self.backend == backends.MASKED.name or backends.on_tensor_cores(
            self.backend, dy.device
        ):
            return dy @ weight
        return linear(dy.reshape(-1, dy.shape[-1]), weight.T, None, self.backend).view(x.shape)

    def of_weight(self, dy: Tensor, x: Tensor, weight: Tensor, seed: Tensor) -> Tensor:
        return weight_gradient(mvue(dy.reshape(-1, dy.shape[-1]), seed), x.reshape(-1, x.shape[-1]))


@dataclass(frozen=True)
class ConvolutionGradients:
    """For a batched input that has been padded already."""

    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def of_input(self, dy: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return self._both(dy, x, weight, [True, False, False])[0]

    def of_weight(self, dy: Tensor, x: Tensor, weight: Tensor, seed: Tensor) -> Tensor:
        tokens = dy.movedim(1, -1)
        estimated = mvue(tokens.flatten(0, -2), seed).view(tokens.shape).movedim(-1, 1)
        return self._both(estimated, x, weight, [False, True, False])[1]

    def _both(self, dy: Tensor, x: Tensor, weight: Tensor, wanted: list[bool]) -> Any:
        none = [0] * len(self.stride)
        geometry = self.stride, none, self.dilation, False, none, self.groups
        return torch.ops.aten.convolution_backward(dy, x, weight, None, *geometry, wanted)


def under_rule(
    rule: BackwardRule,
    product: Callable[[Tensor, Tensor], Tensor],
    gradients: LinearGradients | ConvolutionGradients,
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
    return y + _Zeros.apply(autocast(x), autocast(weight), mask, seed, gradients, y.shape)


class _Zeros(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, weight, ctx.mask, ctx.seed, ctx.gradients, shape = inputs
        ctx.save_for_backward(x, weight)
        return x.new_zeros(()).expand(shape)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), dx, dweight = ctx.saved_tensors, None, None
        if ctx.mask is not None:
            dx = ctx.gradients.of_input(grads[0], x, torch.where(ctx.mask, weight, 0))
        if ctx.seed is not None:
            dweight = ctx.gradients.of_weight(grads[0], x, weight, ctx.seed)
        return dx, dweight, None, None, None, None
