"""Reorders a model's channels so that N:M keeps more, without changing what the model computes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from workbench.surgery import agreement
from workbench.surgery.edits import Edits
from workbench.surgery.graph import Channels, Graph, first_trace
from workbench.surgery.reindex import Reindex, check_optimizers, moments, reindexings
from workbench.surgery.search import search


@dataclass(frozen=True)
class Target:
    """A weight that is to be pruned to N:M."""

    weight: Tensor
    magnitudes: Tensor  # of the weight's shape
    n: int
    m: int
    layout: Callable[[Tensor], Tensor]  # to (outputs, inputs), or (groups, ..., outputs, inputs)
    inputs_dim: int
    kept: Callable[[Tensor], float]  # what its own pattern keeps of such magnitudes


@dataclass(frozen=True)
class Permutation:
    changes: dict[Tensor, Reindex]
    fixed: dict[Tensor, str]  # the targets none of whose inputs could be reordered, and why


def permute_channels(
    model: nn.Module,
    inputs: Any,
    targets: Sequence[Target],
    optimizers: Sequence[Optimizer],
    seed: int,
    edits: Edits,
) -> Permutation:
    """Gradients and optimizer state move too. Nothing lasts unless `edits` is committed."""
    check_optimizers(optimizers)
    example, trace = first_trace(model, inputs)
    graph = Graph(model, trace)
    source, searched = _best_sources(graph, targets, np.random.default_rng(seed))
    changes = reindexings(graph, _pick(source))
    for tensor, reindex in changes.items():
        states = [state[key] for state, key in moments(optimizers, tensor)]
        for own in (tensor, tensor.grad, *states):
            reorder(own, reindex, edits)
    if (after := example.trace()).error is not None:
        raise after.error
    agreement.require(after.results, trace.results, "permuted", "original")
    others = (target for target in targets if target.weight not in searched)
    return Permutation(changes, {target.weight: _why_fixed(graph, target) for target in others})


def reorder(tensor: Tensor | None, reindex: Reindex, edits: Edits) -> None:
    """In its own memory, which DDP's buckets and cuDNN's flat weights may share."""
    if tensor is not None:
        edits.callback(tensor.data.copy_, tensor.data.clone())
        tensor.data.copy_(reindex(tensor))


def _best_sources(
    graph: Graph, targets: Sequence[Target], rng: np.random.Generator
) -> tuple[Channels, set[Tensor]]:
    """For each channel, the one that takes its place; and the weights that had a say."""
    source, searched = np.arange(graph.size), set[Tensor]()
    magnitudes = {target.weight: target.magnitudes for target in targets}
    for cell in graph.cells:
        readers = list(_readers(graph, targets, cell))
        if not readers:
            continue
        first, _, start, channels = readers[0]
        matrices = []
        for target, group, own, order in readers:
            alike = (target.n, target.m, own % target.m) == (first.n, first.m, start % first.m)
            if alike and np.array_equal(order, channels):
                matrix = _by_group(target, magnitudes[target.weight])[group]
                matrices.append(matrix[:, own : own + len(cell)])
                searched.add(target.weight)
        step = np.arange(graph.size)
        step[channels] = channels[
            search(torch.cat(matrices), first.n, first.m, start % first.m, rng)
        ]
        # The search sees neither a transposable pattern's rows, nor the readers that it left out.
        changes = reindexings(graph, _pick(step), among=list(magnitudes))
        moved = {weight: reindex(magnitudes[weight]) for weight, reindex in changes.items()}
        touched = [target for target in targets if target.weight in moved]
        if sum(t.kept(moved[t.weight]) - t.kept(magnitudes[t.weight]) for t in touched) > 0:
            source[channels] = step[channels]
            magnitudes |= moved
    return source, searched


def _readers(
    graph: Graph, targets: Sequence[Target], cell: Channels
) -> Iterator[tuple[Target, int, int, Channels]]:
    """Where the cell is a run of a target's columns: its group, its start, and its order there."""
    inside = np.zeros(graph.size, bool)
    inside[cell] = True
    for target in targets:
        for group, channels in enumerate(_inputs(graph, target)):
            places = np.flatnonzero(inside[channels])
            if len(places) == len(cell) and places[-1] - places[0] < len(cell):
                yield target, group, int(places[0]), channels[places]


def _inputs(graph: Graph, target: Target) -> Channels:
    """(groups, inputs), with no rows if the example did not reach the weight."""
    flow, key = graph.flow, id(target.weight)
    axis = flow.held[key][target.inputs_dim] if key in flow.held else None
    if axis is None:
        return np.zeros((0, 0), int)
    if target.inputs_dim == 1:
        axis = flow.grouped.get(key, axis)
    return graph.of(axis).reshape(-1, target.layout(target.magnitudes).shape[-1])


def _by_group(target: Target, magnitudes: Tensor) -> Tensor:
    """(groups, rows, inputs)"""
    stack = target.layout(magnitudes)
    return stack[None] if stack.ndim == 2 else stack.flatten(1, -2)


def _pick(source: Channels) -> Callable[[Channels], np.ndarray]:
    """A channel may occur several times along a dimension, as in four gates: each in its turn."""

    def pick(channels: Channels) -> np.ndarray:
        indices = np.empty(len(channels), np.int64)
        indices[np.argsort(source[channels], kind="stable")] = np.argsort(channels, kind="stable")
        return indices

    return pick


def _why_fixed(graph: Graph, target: Target) -> str:
    channels = _inputs(graph, target).ravel()
    if not channels.size:
        return "the example does not reach it"
    if not graph.produced[channels].any():
        return "they come from an input, or from an operator that has no rule"
    return next(filter(None, graph.pinned[channels]), "they move in blocks, as heads do")
