"""SR-STE with a second mask for the input gradient, so that both products are N:M.

The second mask prunes the masked weight again, along its outputs. Those are grouped in the best of
some random orders, to lose as few weights as can be. Zhang et al. 2023.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workbench._errors import require_int
from workbench.nn.ops.backward import BackwardRule
from workbench.patterns import NM, Pattern
from workbench.patterns._stack import tiles
from workbench.sparsity.engine.sparse_param import SparseParam, by_rule
from workbench.sparsity.engine.timeline import check_duration, to_steps
from workbench.sparsity.interface.layer_view import LayerView
from workbench.sparsity.methods.ste import SRSTE


def needs_nm(pattern: Pattern) -> str | None:
    return None if isinstance(pattern, NM) else "an N:M pattern, to prune again along the outputs"


def has_second_mask(layer: SparseParam) -> bool:
    """A transposable mask is its own second one."""
    return isinstance(layer.target, NM) and not layer.target.transposable


def with_second_masks(
    rules: Sequence[BackwardRule | None], layers: Sequence[SparseParam]
) -> list[BackwardRule | None]:
    """Adds to each rule the mask of the largest effective weights along the outputs, taken in the
    layer's `order` if it has one. A layer with an adapter gets the exact input gradient."""
    result = dict(zip(layers, rules, strict=True))
    masked = (layer for layer in layers if has_second_mask(layer) and "adapter" not in layer.state)
    for backend, pattern, own in by_rule(masked, lambda layer: layer.target):
        transposes = (_in_order(layer).mT for layer in own)
        for layer, chosen in zip(own, backend.choose_each(transposes, pattern), strict=True):
            chosen, rule = chosen.mT, result[layer]
            if (order := layer.state.get("order")) is not None:
                chosen = torch.empty_like(chosen).index_copy_(-2, order, chosen)
            mask = layer.whole(layer.unstack(chosen).logical_and_(layer.mask))
            result[layer] = BackwardRule(mask, None if rule is None else rule.seed)
    return list(result.values())


def _in_order(layer: SparseParam) -> Tensor:
    weight, order = layer.stack(layer.weight), layer.state.get("order")
    return weight if order is None else weight.index_select(-2, order)


@dataclass(frozen=True, kw_only=True)
class BiMask(SRSTE):
    """Every `permute_every`, `candidates` random orders challenge the present one."""

    permute_every: float = 100
    candidates: int = 100

    name = "bi_mask"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_duration("permute_every", self.permute_every)
        require_int("candidates", self.candidates, least=0)

    def _objection(self, pattern: Pattern) -> str | None:
        return needs_nm(pattern)

    def _check(self, layers: Sequence[SparseParam]) -> None:
        self._interval(layers[0])

    def _interval(self, layer: SparseParam) -> int:
        return to_steps("permute_every", self.permute_every, layer.context.timeline.total)

    def _changes_backward(self, layer: SparseParam) -> bool:
        return self.mvue or has_second_mask(layer)

    def _after_masks(self, layers: Sequence[SparseParam], changed: bool) -> None:
        for layer in layers:
            every = self._interval(layer)
            due = every and (layer.step % every == 0 or "order" not in layer.state)
            if due and layer.sparse and has_second_mask(layer):
                layer.state["order"] = self._best_order(LayerView(layer), layer.target)

    def _best_order(self, layer: LayerView, pattern: Any) -> Tensor:
        mask = layer.mask.contiguous().view(torch.uint8)
        outputs, counted = mask.shape[-2], torch.uint8 if pattern.m < 256 else None

        def survivors(order: Tensor) -> int:
            groups = tiles(mask.index_select(-2, order), pattern.m, mask.shape[-1], 0)
            return int(groups.sum(-2, dtype=counted).clamp_(max=pattern.n).sum())

        orders = [
            layer.state.get("order", torch.arange(outputs)),
            *(torch.randperm(outputs, generator=layer.generator) for _ in range(self.candidates)),
        ]
        return max((order.to(mask.device) for order in orders), key=survivors)

    def _backward_rules(self, layers: Sequence[SparseParam]) -> list[BackwardRule | None]:
        return with_second_masks(super()._backward_rules(layers), layers)
