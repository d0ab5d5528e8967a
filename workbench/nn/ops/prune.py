"""The torch operator that prunes to 2:4t at run time, with its straight-through gradient."""

from typing import Any

import torch
from torch import Tensor

from workbench import backends
from workbench._errors import require_choice
from workbench._internals.torch import is_transformed
from workbench.backends.rules import BY_MAGNITUDE, BY_SIGN, PRUNED_TO, PRUNING
from workbench.nn.modes import is_exported, is_traced


def checked_algorithm(algorithm: str | None) -> str:
    require_choice("algorithm", algorithm or BY_MAGNITUDE, PRUNING)
    return algorithm or BY_MAGNITUDE


def prune_straight_through(weight: Tensor, rule: str, backend: str) -> Tensor:
    """`weight` pruned to 2:4t, with the gradient of the identity."""
    if backend == backends.MASKED.name or is_transformed() or is_exported():
        fixed = weight.detach()
        mask = backends.MASKED.choose(fixed, PRUNED_TO, rule == BY_SIGN)
        return torch.where(mask, weight, weight - fixed)
    return (_prune_op if is_traced(weight) else _EagerPrune.apply)(weight, rule == BY_SIGN, backend)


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


_prune_op = torch.library.custom_op("workbench::prune_2to4t", _prune, mutates_args=())
_prune_op.register_fake(lambda weight, by_sign, backend: weight.new_empty(weight.shape))
_prune_op.register_autograd(_EagerPrune.backward)
