"""A task's metrics over a whole split."""

import itertools
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from workbench._errors import InputError
from workbench.data._source import Batch
from workbench.training.runtime import randomness
from workbench.training.runtime.hardware import Hardware
from workbench.training.runtime.ranks import Ranks
from workbench.training.tasks import Task


def evaluate(
    task: Task, model: nn.Module, batches: Iterable[Batch], hardware: Hardware, ranks: Ranks
) -> dict[str, float]:
    """Every rank gives the same batches, and measures its share of them."""
    measured: list[tuple[int, dict[str, float]]] = []
    ranks.copy_leaders(model.buffers())  # each has running statistics of its own
    model.eval()
    with torch.no_grad(), hardware.autocast(), randomness.borrowed(hardware):
        turns, fed = itertools.tee(_turns(batches, ranks))
        for (_, counts), batch in zip(turns, hardware.feed(own for own, _ in fed), strict=True):
            loss, others = task._measure(model, batch)
            *_, size = task.units(batch).values()
            if counts:
                measured.append((size, {k: float(v) for k, v in {"loss": loss, **others}.items()}))
    model.train()
    values: dict[str, list[tuple[float, int]]] = {}
    for size, metrics in itertools.chain(*ranks.gather(measured)):
        for name, value in metrics.items():
            values.setdefault(name, []).append((value, size))
    if not values:
        raise InputError("the data gave no batch to evaluate on.")
    return task.summarise({name: _mean(own) for name, own in values.items()})


def _mean(weighted: list[tuple[float, int]]) -> float:
    return sum(value * size for value, size in weighted) / sum(size for _, size in weighted)


def _turns(batches: Iterable[Batch], ranks: Ranks) -> Iterator[tuple[Batch, bool]]:
    """This rank's batches, and whether each counts: a sharded model runs on all ranks or none."""
    remaining = iter(batches)
    while turn := list(itertools.islice(remaining, ranks.count)):
        yield turn[ranks.rank % len(turn)], ranks.rank < len(turn)
