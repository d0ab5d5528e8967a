"""Removes channels from a model's tensors and sizes, and from its optimizers."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from workbench._internals.torch import NormBase
from workbench.surgery import sizes
from workbench.surgery.edits import Edits
from workbench.surgery.fold import Fold
from workbench.surgery.graph import Graph
from workbench.surgery.reindex import Reindex, moments, reindexings


def cut(
    graph: Graph,
    keep: np.ndarray,
    folds: Iterable[Fold],
    optimizers: Sequence[Optimizer],
    edits: Edits,
) -> None:
    changes = reindexings(graph, lambda channels: np.flatnonzero(keep[channels]))
    for fold in folds:
        _apply(fold, changes, optimizers, edits)
    after = {tensor: reindex(tensor) for tensor, reindex in changes.items()}
    for module in graph.model.modules():
        own = {name: getattr(module, name) for name in sizes.shapes_of(module)}
        if changed := {name: tuple(after[t].shape) for name, t in own.items() if t in after}:
            for name, size in sizes.sizes_for(module, sizes.shapes_of(module) | changed).items():
                edits.set_size(module, name, size)
            for name in changed:
                edits.mark(module, name)
    for tensor, reindex in changes.items():
        for state, key in moments(optimizers, tensor):
            edits.assign(state, key, reindex(state[key]))
        edits.replace(tensor, after[tensor], None if tensor.grad is None else reindex(tensor.grad))
    _resize_norms(graph, keep, edits)


def _apply(
    fold: Fold, changes: dict[Tensor, Reindex], optimizers: Sequence[Optimizer], edits: Edits
) -> None:
    if fold.bias is not None:
        values = fold.bias.data.clone()
        values[fold.start :][: len(fold.amount)] += fold.amount
        edits.replace(fold.bias, values, fold.bias.grad)
        return
    module: Any = fold.module
    values, dim = fold.amount.to(module.weight.dtype), int(getattr(module, "transposed", False))
    if module.weight in changes and (rows := changes[module.weight].indices.get(dim)) is not None:
        if rows.ndim == 2:  # within each group
            rows = rows + module.weight.shape[1] * np.arange(len(rows))[:, None]
        values = values[rows.ravel()]
    bias = edits.add_bias(module, values)
    for optimizer in optimizers:
        _enlist(optimizer, module.weight, bias, edits)


def _enlist(optimizer: Optimizer, weight: Tensor, bias: Tensor, edits: Edits) -> None:
    """Straight after its weight, where an optimizer that is built afresh will have it."""
    for group in optimizer.param_groups:
        for place in [i + 1 for i, own in enumerate(group["params"]) if own is weight]:
            group["params"].insert(place, bias)
            edits.callback(group["params"].pop, place)
            if names := group.get("param_names"):
                names.insert(place, names[place - 1].removesuffix("weight") + "bias")
                edits.callback(names.pop, place)
            if isinstance(optimizer, torch.optim.Adagrad):  # whose constructor makes its state
                total = torch.full_like(bias, optimizer.defaults["initial_accumulator_value"])
                step = torch.zeros_like(optimizer.state[weight]["step"])
                edits.assign(optimizer.state, bias, {"step": step, "sum": total})


def _resize_norms(graph: Graph, keep: np.ndarray, edits: Edits) -> None:
    """From what they are given, since they need have no tensor."""
    for step, axes in {step.module: (step, axes) for step, axes in graph.flow.norms}.values():
        module = step.module
        own = step.inputs[0].shape[-1:] if step.name == "mean" else step.inputs[0].shape[1:2]
        covered = step.arguments.get("normalized_shape") or own
        pairs = zip(axes, covered, strict=True)
        shape = tuple(n if a is None else int(keep[graph.of(a)].sum()) for a, n in pairs)
        if step.name in ("mean", "rms_norm") and shape != tuple(covered):
            _rescale(module, math.sqrt(math.prod(covered) / math.prod(shape)), shape, edits)
        if isinstance(module, nn.LayerNorm | nn.RMSNorm):
            edits.set_size(module, "normalized_shape", shape)
        elif isinstance(module, nn.GroupNorm | NormBase):
            (name,) = sizes.sizes_of(module)
            edits.set_size(module, name, shape[0])


def _rescale(norm: Any, factor: float, shape: tuple[int, ...], edits: Edits) -> None:
    """With channels of zeros gone, the root of the mean square is larger by this factor. The gain
    makes up for that. Gemma's is 1 + weight, which a call with a weight of zeros shows."""
    weight = getattr(norm, "weight", None)
    if getattr(weight, "shape", None) != shape or len([*norm.parameters()]) != 1:
        return
    assert isinstance(weight, Tensor)
    offset = 0.0
    if not isinstance(norm, nn.RMSNorm):
        given = {"weight": torch.zeros_like(weight)}, weight.new_ones(1, *shape)
        try:
            offset = float(torch.func.functional_call(norm, *given).any())
        except (TypeError, RuntimeError):  # it takes other arguments too, and is no plain norm
            return
    edits.replace(weight, (weight.data + offset) * factor - offset, weight.grad)
