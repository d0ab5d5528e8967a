"""Runs the masked model, and measures what the removed channels still add to each product.

The masked model has zeros for the weights that make those channels. Their biases stay, so each
still emits a constant, and a bias of the next layer can add it instead.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workbench._errors import InputError
from workbench._internals.torch import tree_leaves
from workbench.surgery import choice, sizes
from workbench.surgery.edits import Edits
from workbench.surgery.flow import Consumer
from workbench.surgery.graph import Graph
from workbench.surgery.trace import Example, Step

_NOISE = 16  # in units of the dtype's eps: how much a constant may vary, as through a softmax


@dataclass
class Fold:
    """What to add to `bias[start:]`. With no bias, the module is to gain one."""

    module: nn.Module
    bias: Tensor | None
    start: int
    calls: list[Tensor] = field(default_factory=list)

    @property
    def amount(self) -> Tensor:
        return torch.stack(self.calls).mean(0)


@dataclass
class Masked:
    results: list[Tensor] = field(default_factory=list)
    folds: dict[tuple[int, int], Fold] = field(default_factory=dict)
    inexact: dict[str, str] = field(default_factory=dict)  # why, by module


def run_masked(example: Example, graph: Graph, keep: np.ndarray) -> Masked:
    masked = Masked()
    consumers: dict[Any, list[Consumer]] = {}
    for consumer in graph.flow.consumers:
        if not keep[graph.of(consumer.labels)].all():
            consumers.setdefault(consumer.step.key, []).append(consumer)
    for step, axes in graph.flow.norms:
        if step.name not in ("batch_norm", "instance_norm") and not keep[graph.marked(axes)].all():
            masked.inexact[step.key[0]] = "its statistics are now over fewer channels"
    recurrent = {p.step.key: p for p in graph.flow.producers if "hx" in p.step.arguments}

    def watch(step: Step, given: dict[str, Any]) -> None:
        for consumer in consumers.get(step.key, ()):
            _measure(graph, keep, consumer, given, masked)
        if step.key in recurrent:
            gone = torch.from_numpy(~keep[graph.of(recurrent[step.key].outputs)])
            if any(state[..., gone].any() for state in tree_leaves(given["hx"])):
                masked.inexact[step.key[0]] = (
                    "the removed units start from a state that is not zero"
                )

    with Edits() as edits:
        _mask(graph, keep, edits, masked)
        trace = example.trace(watch)
    if trace.error is not None:
        raise InputError(f"the model cannot run with those channels zeroed: {trace.error}")
    masked.results = trace.results
    return masked


def _mask(graph: Graph, keep: np.ndarray, edits: Edits, masked: Masked) -> None:
    """A channel whose weights are zero already is left exactly as it is."""
    zeroed = ~keep & ~choice.dead(graph)
    for producer in graph.producers:
        channels, weight = graph.of(producer.labels), producer.weight
        if zeroed[channels].any():
            rows = torch.from_numpy(zeroed[channels]).to(weight.device)
            edits.replace(weight, weight.data.masked_fill(rows, 0))
            for bias in producer.biases:
                edits.replace(bias, bias.data.masked_fill(rows.flatten(), 0))
        if any(bias[torch.from_numpy(~keep[channels].ravel())].any() for bias in producer.biases):
            masked.inexact[producer.step.key[0]] = "a removed unit's biases kept its state moving"


def _measure(
    graph: Graph, keep: np.ndarray, consumer: Consumer, given: dict[str, Any], masked: Masked
) -> None:
    step, x = consumer.step, given[consumer.input]
    tensors = [leaf for leaf in tree_leaves(given) if isinstance(leaf, Tensor)]
    weight = tensors[step.inputs.index(consumer.weight)]
    gone = torch.from_numpy(~keep[graph.of(consumer.labels)]).to(x.device)
    if step.name == "convolution":
        only = torch.where(gone.view(-1, *[1] * (x.ndim - 2)), x, 0)
        added = step.op(**given | {"input": only, "bias": None}).movedim(1, -1)
        # Padding reaches only the border, so the centre has what is true of the interior.
        centre = added[:, *(size // 2 for size in added.shape[1:-1])]
        typical = added if consumer.transposed else centre
    else:
        added = typical = x[..., gone] @ (weight if consumer.transposed else weight.T)[gone]
    if not added.any():
        return
    name, amount = step.key[0], typical.reshape(-1, added.shape[-1]).mean(0)
    if (fold := _fold_for(graph, consumer, masked)) is None:
        masked.inexact[name] = "it has no bias to take what the removed channels added"
        return
    fold.calls.append(amount)
    noise = _NOISE * torch.finfo(added.dtype).eps * max(1.0, float(added.abs().max()))
    if (added - fold.calls[0]).abs().max() > noise:
        masked.inexact[name] = _why_it_varies(consumer)


def _fold_for(graph: Graph, consumer: Consumer, masked: Masked) -> Fold | None:
    module: Any = consumer.step.module
    if consumer.bias is None:
        if not (sizes.can_gain_bias(module) and module.weight is consumer.weight.held):
            return None
        return masked.folds.setdefault((id(module), 0), Fold(module, None, 0))
    source = graph.flow.source(consumer.bias)
    assert source is not None
    (part,), (whole,) = graph.flow.known[consumer.bias], graph.flow.known[source]
    start = 0 if part is None or whole is None else int(part[0] - whole[0])
    return masked.folds.setdefault((id(source.held), start), Fold(module, source.held, start))


def _why_it_varies(consumer: Consumer) -> str:
    if consumer.step.name == "convolution" and consumer.transposed:
        return "what the removed channels added varied by position; its mean was folded"
    if any(consumer.step.arguments.get("padding", ())):
        return "zero padding: the fold holds away from the border"
    return "what the removed channels added was not constant; a typical value was folded"
