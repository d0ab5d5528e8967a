"""Asks for new masks, and checks them. Nothing here writes to the model."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from workbench._errors import InputError
from workbench.patterns import NM
from workbench.patterns._protocol import is_adjustable
from workbench.sparsity.engine.sparse_param import SparseParam
from workbench.sparsity.interface.layer_view import LayerView
from workbench.sparsity.interface.method import FromFunction, Method, Reweighted
from workbench.sparsity.selection import registry


class Proposal(NamedTuple):
    """In the shape of this rank's part of the parameter."""

    mask: Tensor
    values: Tensor | None = None  # for the weights that stay


def propose(
    method: Method, layers: Sequence[SparseParam], given: Mapping[str, Tensor]
) -> dict[SparseParam, Proposal]:
    proposals = {}
    for layer in layers:
        if layer.name in given and not layer.begun:
            proposals[layer] = Proposal(layer.part(given[layer.name]))
        elif layer.pruning_func is not None:
            proposals[layer] = _from_pruning_func(layer)
    if rest := [layer for layer in layers if layer not in proposals]:
        with torch.no_grad():
            for layer, chosen in method._choose(rest):
                mask, values = chosen if isinstance(chosen, Reweighted) else (chosen, None)
                if mask is not None or not layer.sparse:
                    mask = method._narrowed(LayerView(layer), _verified(method, layer, mask))
                    values = None if values is None else layer.unstack(values)
                    proposals[layer] = Proposal(layer.unstack(mask), values)
    return proposals


def obeys(layer: SparseParam, mask: Tensor) -> bool:
    """Whether a mask, as a stack, has the pattern's structure. Its budget is its maker's affair."""
    return (layer.pattern.at(None) if is_adjustable(layer.pattern) else layer.pattern).holds(mask)


def _verified(method: Method, layer: SparseParam, chosen: object) -> Tensor:
    wanted = f"method {method.name!r} must return a mask for {layer.name}"
    mask = registry.as_tensor(chosen, wanted, layer.shape).to(layer.weight.device, torch.bool)
    ours = type(method).__module__.startswith("workbench.") and not isinstance(method, FromFunction)
    if not (ours and layer.sparse) and not obeys(layer, mask):
        raise InputError(
            f"the mask that method {method.name!r} chose for {layer.name} does not obey pattern "
            f"'{layer.pattern}'. layer.choose(scores) gives one that does."
        )
    return mask


def _from_pruning_func(layer: SparseParam) -> Proposal:
    assert layer.pruning_func is not None and isinstance(layer.pattern, NM)
    dense = layer.stack(layer.dense())
    pruned, mask = registry.call_pruning_func(layer.pruning_func, dense, layer.pattern, layer.name)
    layer.legal = obeys(layer, mask)
    return Proposal(layer.unstack(mask), None if layer.sparse else layer.unstack(pruned))
