"""A layer's two products that read the weight, as every GPU back end offers them."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from workbench.backends import rules
from workbench.backends.masked import MaskedBackend
from workbench.native.cuda import packed_bytes

Product = Callable[[Tensor, Tensor | None], Tensor]  # by one matrix, of its input and a bias


class Products(Protocol):
    """The weight is of x's dtype, or fp32. No tensor is empty.

    `kept` comes from `new_kept` in training, and is None otherwise. `forward` fills it with
    whatever the same object's `input_gradient` needs. Under a held mask it may be empty, and
    `input_gradient` then turns to the weight again.
    """

    name: str

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, rule: str, kept: Tensor | None
    ) -> Tensor: ...

    def input_gradient(self, dy: Tensor, weight: Tensor, rule: str, kept: Tensor) -> Tensor: ...


class Operands(Protocol):
    """What a 2:4 back end offers beside `Products`, for any layer to be built on."""

    def prepared(
        self, matrix: Tensor, dtype: torch.dtype, trusted: bool, training: bool
    ) -> Product:
        """The product by a 2:4 matrix of any strides. Unless it is `trusted`, this may wait."""

    def drawn_gradient(self, dy: Tensor, x: Tensor, seed: Tensor, first_feature: int) -> Tensor:
        """dy^T x, of MVUE's estimate of dy. Its features are the layer's from `first_feature`."""


def new_kept(weight: Tensor, rule: str) -> Tensor:
    """Room for the packed transpose, or for a mask. The size is the same for every back end, since
    a compiler must know it before one is chosen."""
    size = 0 if rule == rules.HELD else packed_bytes(*weight.shape)
    return weight.new_empty(size, dtype=torch.uint8)


class Stock:
    """Dense products. `masks` prunes the weight, where the rule says so."""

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
