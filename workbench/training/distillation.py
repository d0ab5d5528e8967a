"""Learn from a dense teacher's outputs, as well as from the targets. Hinton et al. 2015."""

import copy
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from workbench._errors import InputError, about, require_number, require_type
from workbench.data._source import Batch, Source
from workbench.surgery.resize import structure
from workbench.tracking.origin import Origin
from workbench.tracking.rebuild import load_weights
from workbench.training.tasks import Classification, NextToken, Regression, Task, predict


class Distillation(Task):
    """Learns from a teacher's outputs as well as from the targets. Evaluation has no teacher.

    Args:
        teacher: A model, or a run as `RUN` or `RUN@STEP`. By default, the run's own model as it
            was before pruning.
        alpha: The teacher's share of the training loss.
        temperature: Both models' logits are divided by it. It has no part in regression.

    Example:
        >>> dense = wb.train("+exp=smoke", "trainer.steps=4", "method=dense")
        >>> run = wb.train("+exp=smoke", "trainer.steps=4", task=wb.tasks.Distillation(dense.path))
    """

    def __init__(
        self,
        teacher: nn.Module | str | os.PathLike[str] | None = None,
        alpha: float = 0.5,
        temperature: float = 2.0,
    ) -> None:
        kinds = nn.Module | str | os.PathLike | None
        require_type("teacher", teacher, kinds, "a model, or the path of a run")
        require_number("alpha", alpha, 0, 1)
        require_number("temperature", temperature, least=1e-6)
        self.teacher, self.alpha, self.temperature = teacher, alpha, temperature
        self._plain: Classification | Regression = Classification()

    def prepare(self, model: nn.Module, data: Source, device: torch.device) -> None:
        if isinstance(self.teacher, str | os.PathLike):
            with about("task.teacher"):
                teacher = Origin(self.teacher).model()
        else:
            teacher = copy.deepcopy(model if self.teacher is None else self.teacher)
        self._teacher = teacher.to(device).eval().requires_grad_(False)
        if data.training_batch(0, 1, 0)[1].is_floating_point():
            self._plain = Regression()
        else:
            self._plain = NextToken() if data.task == NextToken.name else Classification()

    def measure(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        outputs = predict(model, batch[0])
        metrics = self._plain._compare(outputs, batch[1], model.training)
        if not model.training:
            return metrics
        with torch.no_grad():
            taught = predict(self._teacher, batch[0])
        if taught.shape != outputs.shape:
            raise InputError(
                f"the teacher's outputs have shape {tuple(taught.shape)}, and the model's "
                f"{tuple(outputs.shape)}."
            )
        distance = self._distance(outputs.float(), taught.float())
        loss = (1 - self.alpha) * metrics["loss"] + self.alpha * distance
        return {**metrics, "loss": loss, "distillation": distance}

    def _distance(self, outputs: Tensor, taught: Tensor) -> Tensor:
        if isinstance(self._plain, Regression):
            return functional.mse_loss(outputs, taught)
        ours, theirs = (
            (own.flatten(0, -2) / self.temperature).log_softmax(-1) for own in (outputs, taught)
        )
        divergence = functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)
        return divergence * self.temperature**2  # which keeps the gradient's size

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        return self._plain.summarise(means)

    def units(self, batch: Batch) -> dict[str, int]:
        return self._plain.units(batch)

    def state_dict(self) -> dict[str, Any]:
        """The teacher, if nothing else holds it."""
        if self.teacher is not None:
            return {}
        return {"teacher": self._teacher.state_dict(), "structure": structure(self._teacher)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state:
            load_weights(self._teacher, state["teacher"], state["structure"])
