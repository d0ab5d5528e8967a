"""A task's metrics over a whole split."""

from collections.abc import Iterable

import torch
from torch import nn

from workbench.data._source import Batch
from workbench.training.tasks import Task


def evaluate(task: Task, model: nn.Module, batches: Iterable[Batch]) -> dict[str, float]:
    sums: dict[str, float] = {}
    count = 0
    model.eval()
    with torch.no_grad():
        for batch in batches:
            loss, others = task._measure(model, batch)
            *_, size = task.units(batch).values()
            for name, value in {"loss": loss, **others}.items():
                sums[name] = sums.get(name, 0.0) + float(value) * size
            count += size
    model.train()
    return task.summarise({name: total / count for name, total in sums.items()})
