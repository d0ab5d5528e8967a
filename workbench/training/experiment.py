"""Builds everything that a config describes. Whatever is wrong with it surfaces here."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from workbench._build import build, build_part, not_a_group
from workbench._errors import InputError, about, require_type
from workbench.data._dataset import as_source
from workbench.data._source import Batch, Source, Split
from workbench.patterns import Channel
from workbench.sparsity import methods, refusals
from workbench.sparsity.shrink import excluded_weights, shrink
from workbench.sparsity.sparsifier import Sparsifier
from workbench.sparsity.sparsify import sparsify
from workbench.surgery.reindex import check_optimizers
from workbench.training.evaluation import evaluate
from workbench.training.hardware import Hardware
from workbench.training.learner import Learner
from workbench.training.settings import Settings
from workbench.training.tasks import make_task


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
        self.task = make_task(build("task", settings.task, may_be_function=True))
        self.data: Source = as_source(build("data", settings.data), seed=settings.seed)
        if None not in (self.task.name, self.data.task) and self.task.name != self.data.task:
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
        if not isinstance(settings.schedule, Mapping):
            raise not_a_group("schedule", settings.schedule)
        self._schedule = build_part("schedule", settings.schedule)
        self.phase, *self.later_phases = settings.shrink.phases(settings.trainer.steps)
        self.sparsifier = self._sparsify()
        if self.later_phases:
            self._check_shrinking()

    def learner_for(self, model: nn.Module) -> Learner:
        optimizer = build("optimizer", self.settings.optimizer, {"params": model.parameters()})
        return Learner(model, optimizer, self.task, self.settings.trainer.clip_norm, self.hardware)

    def shrink(self) -> None:
        """Ends this phase. In the next, the method and the learning rate start afresh."""
        own = self.settings.shrink
        masks = self.sparsifier.masks() if own.sparsity is None else None
        with about("shrink"):
            shrink(
                self.sparsifier.finalize(),
                next(self.training_batches())[0],
                own.sparsity,
                optimizer=self.learner.optimizer,
                masks=masks,
                score=own.score,
                allocation=own.allocation,
                exclude=own.exclude,
                calibration=self._calibration(),
                loss_fn=self._loss,
            )
        self.phase = self.later_phases.pop(0)
        if masks is not None and not self.later_phases:  # the masks have done their work
            self.method, self._schedule = methods.Dense(), None
        self.sparsifier = self._sparsify()

    def rate_factor(self, steps_taken: int) -> float:
        return self.lr_factor(*self.sparsifier.rate_clock(steps_taken - self.phase.start))

    def _check_shrinking(self) -> None:
        """What would otherwise be refused only after a phase of training."""
        sparsifier, own = self.sparsifier, self.settings.shrink
        layers = list(sparsifier._layers.values())
        by_channel = self.method._prunes and any(isinstance(x.target, Channel) for x in layers)
        if own.sparsity is None and not by_channel:
            raise InputError(
                "shrink.at needs shrink.sparsity, or masks of pattern=channel to go by."
            )
        with about("shrink"):
            excluded_weights(self.learner.model, own.exclude)
            check_optimizers([self.learner.optimizer])
        for phase in self.later_phases[: -1 if own.sparsity is None else None]:
            refusals.timeline(self.method, sparsifier._schedule, len(phase), layers)

    def _sparsify(self) -> Sparsifier:
        settings, learner = self.settings, self.learner
        example, _ = next(self.hardware.feed([self.data.training_batch(0, 1, 0)]))
        sparsifier = sparsify(
            learner.model,
            learner.optimizer,
            method=self.method,
            pattern=build_part("pattern", settings.pattern),
            algorithm=settings.algorithm,
            sparsity=settings.sparsity,
            schedule=self._schedule,
            allocation=settings.allocation,
            total_steps=len(self.phase),
            layers=build_part("layers", settings.layers),
            exclude=_excluded(settings, learner.model),
            calibration=self._calibration(),
            loss_fn=self._loss,
            permute=settings.permute,
            example_inputs=example,
            backend=settings.backend,
            seed=settings.seed,
            memory_budget=settings.memory_budget,
            serialization=settings.serialization,
        )
        sparsifier._count_skipped_steps()  # the loop and the learning rate count them too
        return sparsifier

    def training_batches(self) -> Iterator[Batch]:
        return self._batches(self.settings.trainer.steps, self.settings.seed)

    def _calibration(self) -> Iterator[Batch] | None:
        count = self.settings.trainer.calibration_batches
        return self._batches(count, self.settings.seed + 1) if count else None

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
                evaluate(self.task, model, self.hardware.feed([self.data.training_batch(0, 2, 0)]))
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
