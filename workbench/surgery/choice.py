"""Which channels go: what was asked for, and then what the graph allows of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench._errors import InputError, require_choice
from workbench.patterns._ranking import kept_count
from workbench.surgery.flow import Producer
from workbench.surgery.graph import OUTPUT, Channels, Graph

Importance = Callable[[Tensor], Tensor]  # from a weight, to a number for each of its entries


@dataclass(frozen=True)
class Choice:
    """Each array has an entry for each channel."""

    keep: np.ndarray
    spared: np.ndarray  # why it stays although it was to go, or ""


def channel_means(graph: Graph, of: Importance, producers: list[Producer]) -> np.ndarray:
    """For each channel, the mean over the weights that make it."""
    sums, counts = np.zeros((2, graph.size))
    for producer in producers:
        values = of(producer.weight).detach().to("cpu", torch.float64).numpy()
        others = tuple(dim for dim, size in enumerate(producer.labels.shape) if size == 1)
        channels = graph.of(producer.labels).ravel()
        np.add.at(sums, channels, values.sum(others).ravel())
        np.add.at(counts, channels, values.size // channels.size)
    return sums / np.maximum(counts, 1)


def dead(graph: Graph, masks: Mapping[str, Tensor] | None = None) -> np.ndarray:
    """The channels whose weights are all zero, or all outside their masks."""
    makers = [producer for producer in graph.producers if not producer.depthwise]
    return graph.produced & (channel_means(graph, _present(graph, masks), makers) == 0)


def _present(graph: Graph, masks: Mapping[str, Tensor] | None) -> Importance:
    def present(weight: Tensor) -> Tensor:
        mask = (masks or {}).get(graph.names[id(weight)])
        return weight != 0 if mask is None else (weight != 0) & mask.to(weight.device)

    return present


def by_score(graph: Graph, scores: np.ndarray, sparsity: float, globally: bool) -> Choice:
    keep = np.zeros(graph.size, bool)
    counts = [kept_count(len(family), sparsity) for family in graph.families]
    if globally:
        free = np.flatnonzero(graph.free)
        best = _best_first(free, scores)[: kept_count(len(free), sparsity)]
        counts = [np.isin(family, best).sum() for family in graph.families]
    # Cells take turns, so that the groups of a convolution come out as even as they can.
    turn = np.zeros(graph.size)
    for cell in graph.cells:
        turn[_best_first(cell, scores)] = (np.arange(len(cell)) + 0.5) / len(cell)
    for family, count in zip(graph.families, counts, strict=True):
        keep[_best_first(_best_first(family, scores), -turn)[:count]] = True
    return settle(graph, graph.produced & ~keep & (sparsity > 0), scores)


def by_masks(graph: Graph, scores: np.ndarray, masks: Mapping[str, Tensor] | None) -> Choice:
    gone = dead(graph, masks)
    if not gone.any():
        raise InputError(
            "no channel has only zeros for weights in all the layers that make it, so there is "
            "nothing to remove. Give either sparsity or keep."
        )
    choice = settle(graph, gone, scores)
    for producer in graph.producers:
        empty = channel_means(graph, _present(graph, masks), [producer]) == 0
        choice.spared[empty & graph.marked([producer.labels]) & ~gone] = "another layer makes them"
    return choice


def by_name(graph: Graph, scores: np.ndarray, keep: Mapping[str, Any]) -> Choice:
    gone, wanted, partly = np.zeros((3, graph.size), bool)
    for name, given in keep.items():
        staying, leaving = np.zeros((2, graph.size), bool)
        for outputs, indices in _named_outputs(graph, name, given):
            staying[outputs[indices]] = True
            leaving[np.delete(outputs, indices)] = True
        if (graph.pinned[leaving] == OUTPUT).any():
            raise InputError(f"keep[{name!r}] would change the size of the model's output.")
        if (staying & gone).any() or (leaving & ~staying & wanted).any():
            raise InputError(
                f"keep[{name!r}] contradicts an earlier entry, for a layer that shares its "
                "channels. Give them the same indices, or name only one."
            )
        gone, wanted = gone | (leaving & ~staying), wanted | staying
        partly |= leaving & staying
    choice = settle(graph, gone, scores)
    choice.spared[partly] = "they go with outputs that stay, as in one head"
    return choice


def _named_outputs(graph: Graph, name: str, given: Any) -> list[tuple[Channels, np.ndarray]]:
    """A recurrent module has outputs in each layer and direction."""
    layers: dict[str, list[Channels]] = {}
    for producer in graph.producers:
        layers.setdefault(graph.layer_of(producer), []).append(graph.of(producer.outputs))
    for step, (*_, axis) in graph.flow.norms:
        if axis is not None:
            layers.setdefault(step.key[0], [graph.of(axis)])
    require_choice("layer in keep", name, layers)
    first, *others = layers[name]
    module = dict(graph.model.named_modules()).get(name)
    if not isinstance(module, torch.nn.RNNBase):
        return [(first, _indices(name, given, len(first)))]
    indices = _indices(name, given, len(first) * (1 + module.bidirectional))
    each = [indices[indices < len(first)], indices[indices >= len(first)] - len(first)]
    each = each if len(each[1]) else each[:1]
    # Each layer and direction is there twice, for weight_ih and weight_hh.
    return [(own, each[i // 2 % len(each)]) for i, own in enumerate([first, *others])]


def _indices(name: str, given: Any, size: int) -> np.ndarray:
    listed = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(listed, list | tuple | range | set | frozenset):
        raise InputError(f"keep[{name!r}] must be a list of indices, not {given!r}.")
    indices = [own.item() if hasattr(own, "item") else own for own in listed]
    for own in indices:
        if type(own) is not int or not 0 <= own < size:
            raise InputError(
                f"keep[{name!r}] holds {own!r}, and must hold indices from 0 to {size - 1}."
            )
    if not indices or len(set(indices)) < len(indices):
        raise InputError(f"keep[{name!r}] must hold at least one index, and none twice.")
    return np.array(indices)


def settle(graph: Graph, gone: np.ndarray, scores: np.ndarray) -> Choice:
    """Only ever gives channels back, the best first, and so comes to an end."""
    choice = Choice(~gone | ~graph.free, np.where(gone, graph.pinned, ""))

    def restore(channels: Channels, count: int, reason: str) -> None:
        while choice.keep[channels].sum() < count:
            best = _best_first(channels[~choice.keep[channels]], scores)[0]
            choice.keep[best], choice.spared[best] = True, reason

    parts = (part for balance in graph.flow.balances for part in balance.parts)
    for axis in (*graph.axes, *parts):
        restore(graph.of(axis), 1, "at least one channel stays")
    before = None
    while before != (before := choice.keep.sum()):
        for balance in graph.flow.balances:
            each = [graph.of(part) for part in balance.parts]
            most = max(choice.keep[part].sum() for part in each)
            for part in each:
                restore(part, most, f"rounded, since {balance.reason}")
    return choice


def _best_first(channels: Channels, scores: np.ndarray) -> Channels:
    return channels[np.argsort(-scores[channels], kind="stable")]
