"""The dense stand-in for a 2:4 back end, and the room that either keeps for the backward pass."""

from collections.abc import Callable

import torch
from torch import Tensor

from workbench.backends import rules
from workbench.backends.masked import MaskedBackend
from workbench.native.cuda import packed_bytes

Product = Callable[[Tensor, Tensor | None], Tensor]  # by one matrix, of its input and a bias


def new_kept(weight: Tensor, rule: str) -> Tensor:
    """Room for the packed transpose, or for a mask. The size is the same for every back end, since
    a compiler must know it before one is chosen."""
    size = 0 if rule == rules.HELD else packed_bytes(*weight.shape)
    return weight.new_empty(size, dtype=torch.uint8)


class Stock:
    """A TensorCoreBackend's two products, dense. `masks` prunes where the rule says so."""

    name = "masked"

    def __init__(self, masks: MaskedBackend) -> None:
        self._masks = masks

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, rule: str, kept: Tensor | None
    ) -> Tensor:
        return torch.nn.functional.linear(x, self.effective(weight, rule, kept).to(x.dtype), bias)

    def input_gradient(self, dy: Tensor, weight: Tensor, rule: str, kept: Tensor) -> Tensor:
        return dy @ self.effective_again(weight, rule, kept).to(dy.dtype)

    def effective(self, weight: Tensor, rule: str, kept: Tensor | None) -> Tensor:
        if kept is not None:
            kept.zero_()  # it is an operator's output, and so must not be left to chance
        if rule not in rules.PRUNING:
            return weight
        mask = self._masks.choose(weight, rules.PRUNED_TO, rule == rules.BY_SIGN)
        if kept is not None:
            _mask_in(kept, weight).copy_(mask)
        return torch.where(mask, weight, 0)

    def effective_again(self, weight: Tensor, rule: str, kept: Tensor) -> Tensor:
        return torch.where(_mask_in(kept, weight), weight, 0) if rule in rules.PRUNING else weight


def _mask_in(kept: Tensor, weight: Tensor) -> Tensor:
    return kept[: weight.numel()].view(torch.bool).view(weight.shape)
