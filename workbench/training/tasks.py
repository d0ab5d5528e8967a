"""A task is a loss and its metrics."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from workbench._errors import require_number
from workbench.data._source import Batch

_LARGEST_EXPONENT = 700  # beyond this a float overflows


@dataclass(frozen=True)
class Classification:
    """Cross-entropy and accuracy. Label smoothing applies in training only."""

    label_smoothing: float = 0.0

    name: ClassVar[str] = "classification"

    def __post_init__(self) -> None:
        require_number("label_smoothing", self.label_smoothing, 0, 1)

    def _measure(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        """The mean loss and the accuracy."""
        logits, targets = model(batch[0]).flatten(0, -2), batch[1].flatten()
        smoothing = self.label_smoothing if model.training else 0.0
        loss = nn.functional.cross_entropy(logits, targets, label_smoothing=smoothing)
        return loss, (logits.detach().argmax(-1) == targets).float().mean()

    def _evaluate(self, model: nn.Module, batches: Iterable[Batch]) -> dict[str, float]:
        loss_sum = correct = count = 0.0
        model.eval()
        with torch.no_grad():
            for batch in batches:
                loss, accuracy = self._measure(model, batch)
                size = batch[1].numel()
                loss_sum += float(loss) * size
                correct += round(float(accuracy) * size)
                count += size
        model.train()
        return {"loss": loss_sum / count, "accuracy": correct / count}

    def _units(self, batch: Batch) -> dict[str, int]:
        """What throughput counts."""
        return {"samples": len(batch[1])}


@dataclass(frozen=True)
class NextToken(Classification):
    """Classification at every position, with perplexity and tokens per second."""

    name: ClassVar[str] = "next_token"

    def _evaluate(self, model: nn.Module, batches: Iterable[Batch]) -> dict[str, float]:
        metrics = super()._evaluate(model, batches)
        return {**metrics, "perplexity": math.exp(min(metrics["loss"], _LARGEST_EXPONENT))}

    def _units(self, batch: Batch) -> dict[str, int]:
        return {**super()._units(batch), "tokens": batch[1].numel()}
