"""Builds everything that a config describes. Whatever is wrong with it surfaces here."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from workbench._build import build, build_part, not_a_group
from workbench._errors import InputError, require_type
from workbench.data._source import Batch, Source, Split
from workbench.sparsity import methods
from workbench.sparsity.sparsifier import Sparsifier
from workbench.sparsity.sparsify import sparsify
from workbench.training.hardware import Hardware
from workbench.training.learner import Learner
from workbench.training.settings import Settings
from workbench.training.tasks import Classification


class Experiment:
    """Seeds torch's generator. `model` and `method` stand in for the config's own."""

    def __init__(
        self,
        settings: Settings,
        hardware: Hardware,
        model: nn.Module | None = None,
        method: methods.Spelling | None = None,
    ) -> None:
        self.settings, self.hardware = settings, hardware
        if method is None:
            method = build("method", settings.method, may_be_function=True)
        self.method = methods.make_method(method)
        self.lr_factor: Callable[[int, int], float] = build("lr_schedule", settings.lr_schedule)
        self.task: Classification = build("task", settings.task)
        require_type("task", self.task, Classification, "one of workbench.tasks")
        self.data: Source = build("data", settings.data)
        if self.task.name != self.data.task:
            raise InputError(
                f"task {self.task.name!r} does not suit {type(self.data).__name__}. "
                f"Use task={self.data.task}."
            )
        torch.manual_seed(settings.seed)
        if model is None:
            model = build("model", settings.model, self.data.sizes)
        require_type("model", model, nn.Module, "a torch.nn.Module")
        self._try_batch(model.to(hardware.device))
        self.learner = self.learner_for(model.train())
        self.sparsifier = self._sparsify()

    def learner_for(self, model: nn.Module) -> Learner:
        optimizer = build("optimizer", self.settings.optimizer, {"params": model.parameters()})
        return Learner(model, optimizer, self.task, self.settings.trainer.clip_norm, self.hardware)

    def _sparsify(self) -> Sparsifier:
        settings, learner = self.settings, self.learner
        if not isinstance(settings.schedule, Mapping):
            raise not_a_group("schedule", settings.schedule)
        count = settings.trainer.calibration_batches
        example, _ = next(self.hardware.feed([self.data.training_batch(0, 1, 0)]))
        sparsifier = sparsify(
            learner.model,
            learner.optimizer,
            method=self.method,
            pattern=build_part("pattern", settings.pattern),
            algorithm=settings.algorithm,
            sparsity=settings.sparsity,
            schedule=build_part("schedule", settings.schedule),
            allocation=settings.allocation,
            total_steps=settings.trainer.steps,
            layers=build_part("layers", settings.layers),
            exclude=_excluded(settings, learner.model),
            calibration=self._batches(count, settings.seed + 1) if count else None,
            loss_fn=self._loss,
            example_inputs=example,
            backend=settings.backend,
            seed=settings.seed,
        )
        sparsifier._count_skipped_steps()  # the loop and the learning rate count them too
        return sparsifier

    def training_batches(self) -> Iterator[Batch]:
        return self._batches(self.settings.trainer.steps, self.settings.seed)

    def _batches(self, count: int, seed: int) -> Iterator[Batch]:
        size = self.settings.trainer.batch_size
        return self.hardware.feed(self.data.training_batch(s, size, seed) for s in range(count))

    def _loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.task._measure(model, batch)[0]

    def batches(self, split: Split) -> Iterator[Batch]:
        return self.hardware.feed(self.data.batches(split, self.settings.trainer.batch_size))

    def _try_batch(self, model: nn.Module) -> None:
        try:
            with self.hardware.autocast():
                self.task._evaluate(model, self.hardware.feed([self.data.training_batch(0, 2, 0)]))
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            raise InputError(
                f"model {type(model).__name__} cannot take a batch of "
                f"{type(self.data).__name__}: {error}"
            ) from error


def _excluded(settings: Settings, model: nn.Module) -> Any:
    """`auto` keeps the model's `head` dense, unless `layers` says what to prune."""
    if settings.exclude != "auto":
        return settings.exclude
    has_head = isinstance(getattr(model, "head", None), nn.Module)
    return "head" if has_head and settings.layers is None else None
