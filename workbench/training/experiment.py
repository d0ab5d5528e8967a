"""Builds everything that a config describes. Whatever is wrong with it surfaces here."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from hydra.utils import get_object
from torch import nn

from workbench._errors import InputError, require_options, require_type
from workbench.data._source import Batch, Source, Split
from workbench.sparsity.methods import Method, make_method
from workbench.sparsity.sparsifier import Sparsifier
from workbench.sparsity.sparsify import sparsify
from workbench.training.hardware import Hardware
from workbench.training.learner import Learner
from workbench.training.settings import Settings, about
from workbench.training.tasks import Classification


class Experiment:
    """Seeds torch's generator. `model` and `method` stand in for the config's own."""

    def __init__(
        self,
        settings: Settings,
        hardware: Hardware,
        model: nn.Module | None = None,
        method: str | Method | None = None,
    ) -> None:
        self.settings, self.hardware = settings, hardware
        self.method = make_method(_build("method", settings.method) if method is None else method)
        self.schedule = _build("schedule", settings.schedule)
        self.lr_factor: Callable[[int, int], float] = _build("lr_schedule", settings.lr_schedule)
        self.task: Classification = _build("task", settings.task)
        require_type("task", self.task, Classification, "one of workbench.tasks")
        self.data: Source = _build("data", settings.data)
        if self.task.name != self.data.task:
            raise InputError(
                f"task {self.task.name!r} does not suit {type(self.data).__name__}. "
                f"Use task={self.data.task}."
            )
        torch.manual_seed(settings.seed)
        if model is None:
            model = _build("model", settings.model, self.data.sizes)
        require_type("model", model, nn.Module, "a torch.nn.Module")
        self._try_batch(model.to(hardware.device))
        self.learner = self.learner_for(model.train())
        self.sparsifier = self.sparsify(self.learner, self.schedule)

    def learner_for(self, model: nn.Module) -> Learner:
        optimizer = _build("optimizer", self.settings.optimizer, {"params": model.parameters()})
        return Learner(model, optimizer, self.task, self.settings.trainer.clip_norm, self.hardware)

    def sparsify(self, learner: Learner, schedule: Any) -> Sparsifier:
        settings = self.settings
        sparsifier = sparsify(
            learner.model,
            learner.optimizer,
            method=self.method,
            pattern=settings.pattern,
            sparsity=settings.sparsity,
            schedule=schedule,
            total_steps=settings.trainer.steps,
            layers=settings.layers,
            exclude=_excluded(settings, learner.model),
            backend=settings.backend,
            seed=settings.seed,
        )
        sparsifier._count_skipped_steps()  # the loop and the learning rate count them too
        return sparsifier

    def training_batches(self) -> Iterator[Batch]:
        trainer, seed = self.settings.trainer, self.settings.seed
        steps = range(trainer.steps)
        return self.hardware.feed(
            self.data.training_batch(s, trainer.batch_size, seed) for s in steps
        )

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


def _build(group: str, node: Any, offered: Mapping[str, Any] | None = None) -> Any:
    """Calls the group's `_target_` with its keys, and with what it takes of `offered`."""
    if not isinstance(node, Mapping) or "_target_" not in node:
        raise InputError(
            f"{group} is a config group and cannot be set to {node!r}. In an experiment file, "
            f"choose one under `defaults:`, as `- override /{group}: NAME`."
        )
    options = {key: value for key, value in node.items() if key != "_target_"}
    try:
        target = get_object(node["_target_"])
        parameters = inspect.signature(target).parameters
    except (ImportError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{group}._target_: cannot load {node['_target_']!r}. {error}") from None
    require_options(target, options, f"{group}.")
    options = {key: value for key, value in (offered or {}).items() if key in parameters} | options
    for name, p in parameters.items():
        if (
            p.default is p.empty
            and name not in options
            and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        ):
            raise InputError(
                f"{group} {target.__name__} needs {name}, which neither the config nor the data "
                f"gives. Choose a {group} that suits the data, or set +{group}.{name}=..."
            )
    with about(group):
        try:
            return target(**options)
        except InputError:
            raise
        except (ValueError, TypeError, IndexError, RuntimeError) as error:  # torch's own checks
            shown = {key: value for key, value in node.items() if key != "_target_"}
            raise InputError(f"{target.__name__} refused {shown}: {error}") from error
