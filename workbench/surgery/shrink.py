"""Shrinking from start to end: trace, choose, fold, cut, and check the result by running it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from workbench.surgery import agreement
from workbench.surgery.choice import Choice
from workbench.surgery.cut import cut
from workbench.surgery.edits import Edits
from workbench.surgery.fold import run_masked
from workbench.surgery.follow import Follower
from workbench.surgery.graph import Graph, Rigid, first_trace, unused
from workbench.surgery.reindex import check_optimizers
from workbench.surgery.report import ShrinkReport, layer_cuts


def remove_channels(
    model: nn.Module,
    inputs: Any,
    choose: Callable[[Graph], Choice],
    whole: Iterable[int],
    optimizers: Sequence[Optimizer],
    edits: Edits,
) -> ShrinkReport:
    """`whole` has the ids of weights whose outputs stay. The caller commits `edits`."""
    check_optimizers(optimizers)
    example, first = first_trace(model, inputs)
    before, count = dict(model.named_parameters()), _count(model)
    idle, rigid, trace = unused(model, first), Rigid(), None
    while trace is None:  # each round but the last pins something more
        graph = Graph(model, first, rigid, hidden_may_change=True, whole=whole)
        choice = choose(graph)
        masked = run_masked(example, graph, choice.keep)
        with Edits() as attempt:
            cut(graph, choice.keep, masked.folds.values(), optimizers, attempt)
            if (trace := Follower(example, graph, choice.keep).run(attempt, rigid)) is not None:
                edits.push(attempt.pop_all())
    if not masked.inexact:
        agreement.require(trace.results, masked.results, "shrunk", "masked")
    return ShrinkReport(
        layers=layer_cuts(graph, choice),
        parameters=(count, _count(model)),
        difference=agreement.difference(trace.results, masked.results),
        change=agreement.difference(trace.results, first.results),
        inexact=masked.inexact,
        new_biases=tuple(name for name, _ in model.named_parameters() if name not in before),
        unused=tuple(idle),
    )


def _count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
