"""Turns the backward pass that a method asks for into the rule that a module follows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from workbench._errors import InputError
from workbench.nn.ops.backward import BackwardRule, seed_counter
from workbench.patterns import NM
from workbench.sparsity.engine.sparse_param import SparseParam, by_rule
from workbench.sparsity.interface.answers import Backward
from workbench.sparsity.interface.layer_view import LayerView
from workbench.sparsity.interface.method import Method


def ask(method: Method, layers: Sequence[SparseParam]) -> dict[SparseParam, BackwardRule]:
    """The rules for the coming step, of the layers that have one."""
    asked = {x: own for x in layers if (own := method.backward(LayerView(x))) is not None}
    for layer, own in asked.items():
        if not isinstance(own, Backward):
            raise InputError(f"backward must return a Backward or None, not {type(own).__name__}.")
        if own.prune_outputs and not isinstance(layer.target, NM):
            raise InputError(f"prune_outputs needs an N:M pattern, and not '{layer.target}'.")
    masks = _along_outputs({x: own.order for x, own in asked.items() if own.prune_outputs})
    rules = {}
    for layer, own in asked.items():
        mask, seed = masks.get(layer), None
        if own.mask is not None:
            view = LayerView(layer)
            mask = view.to_parameter(view._checked(own.mask, "backward mask").bool())
        if own.mvue:
            start = layer.context.seed_for(f"mvue {layer.name}", layer.step)
            seed = seed_counter(start, layer.parameter.device, layer.backward)
        if mask is not None or seed is not None:
            rules[layer] = BackwardRule(mask, seed)
    return rules


def _along_outputs(orders: dict[SparseParam, Tensor | None]) -> dict[SparseParam, Tensor]:
    """The masks of the largest effective weights. A transposable mask is its own second one."""

    def transposed(layer: SparseParam) -> Tensor:
        weight, order = layer.stack(layer.weight), orders[layer]
        return (weight if order is None else weight.index_select(-2, order)).mT

    masks, plain = {}, (x for x in orders if isinstance(x.target, NM) and not x.target.transposable)
    for backend, pattern, own in by_rule(plain, lambda layer: layer.target):
        for layer, mask in zip(
            own, backend.choose_each(map(transposed, own), pattern), strict=True
        ):
            mask = mask.mT
            if (order := orders[layer]) is not None:
                mask = torch.empty_like(mask).index_copy_(-2, order, mask)
            masks[layer] = layer.whole(layer.unstack(mask).logical_and_(layer.mask))
    return masks
