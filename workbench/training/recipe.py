"""Builds the objects that a config describes. Whatever is wrong with it surfaces here."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from workbench._build import build, build_part, not_a_group
from workbench._errors import InputError, about, require_type
from workbench.data._dataset import as_source
from workbench.data._source import Batch, Source, Split
from workbench.methods import Dense, Method
from workbench.patterns import parse_pattern
from workbench.sparsity import schedules
from workbench.sparsity.selection import refusals
from workbench.sparsity.sparsifier import Sparsifier
from workbench.sparsity.sparsify import sparsify
from workbench.tracking.origin import Origin
from workbench.tracking.rebuild import built_for, load_weights
from workbench.training import storage
from workbench.training.batches import OwnBatches
from workbench.training.callbacks import as_callback
from workbench.training.config.epochs import in_steps
from workbench.training.config.settings import Settings
from workbench.training.config.user_objects import IN_PYTHON, UserObjects
from workbench.training.metrics.evaluation import evaluate
from workbench.training.runtime import blocks, limits, randomness
from workbench.training.runtime.deferred import DeferredWeights
from workbench.training.runtime.hardware import Hardware
from workbench.training.runtime.ranks import ALONE, Ranks
from workbench.training.runtime.workers import made_ahead
from workbench.training.tasks import make_task, piece

Masks = dict[str, Tensor]


class Recipe:
    """What stays the same throughout a run, and makers of the rest. Seeds the global generators."""

    def __init__(
        self, settings: Settings, hardware: Hardware, user_objects: UserObjects, ranks: Ranks
    ) -> None:
        self.settings, self.hardware, self.ranks = settings, hardware, ranks
        self._user_objects, trainer = user_objects, settings.trainer
        self.sharded = ranks.count > 1 and trainer.parallel == "fsdp"
        self._check_ranks()
        storage.check(settings, self.sharded)
        if isinstance(settings.pattern, str):
            parse_pattern(settings.pattern)  # so that a bad one is refused before anything is built
        randomness.seed_all(settings.seed)
        self.method = user_objects.method_for(settings.method)
        if settings.lora:
            with about("lora"):
                refusals.check_frozen(self.method)
        self.lr_factor: Callable[[int, int], float] = build("lr_schedule", settings.lr_schedule)
        self.task = make_task(self._part("task", may_be_function=True))
        self.data: Source = as_source(self._part("data"), seed=settings.seed)
        if self.task.name and self.data.task and self.task.name != self.data.task:
            raise InputError(
                f"task {self.task.name!r} does not suit {type(self.data).__name__}. "
                f"Use task={self.data.task}."
            )
        limits.require_room_for_batch(self.data.training_batch(0, 1, 0), trainer.batch_size)
        self.callbacks = _callbacks(settings.callbacks, user_objects.callbacks)
        if not isinstance(settings.schedule, Mapping):
            raise not_a_group("schedule", settings.schedule)
        self._schedule = build_part("schedule", settings.schedule)
        self.settings = in_steps(settings, self.data)
        self.phases = settings.shrink.phases(self.settings.trainer.horizon)
        self._own_batch = OwnBatches(self.data, trainer, settings.seed, ranks)

    def model(self, checkpoint: Mapping[str, Any] | None) -> tuple[nn.Module, Masks | None]:
        """On its device and with the weights to start from, and the masks to start from if any."""
        device = self.hardware.device
        if self.sharded and self._user_objects.model is None:
            with (weights := DeferredWeights()).taping():
                model, masks = self._first_model(checkpoint)
                weights.defer(model)
            blocks.shard(model, device, self.ranks.count)
            weights.fill(model, device)
        else:
            model, masks = self._first_model(checkpoint)
            if self.sharded:
                blocks.shard(model, device, self.ranks.count)
            else:
                model = model.to(device)
        self._try_batch(model)
        return model.train(), masks

    def _first_model(self, checkpoint: Mapping[str, Any] | None) -> tuple[nn.Module, Masks | None]:
        settings, masks = self.settings, None
        if checkpoint is None:
            model = self._new_model()
        else:
            weights = checkpoint["model"], checkpoint.get("structure", {})
            model = built_for(*weights, settings.model, self._new_model)
        if self._user_objects.model is not None:  # which our seed has had no part in
            self.ranks.copy_leaders([*model.parameters(), *model.buffers()])
        if settings.init_from is not None and checkpoint is None:
            with about("init_from"):
                origin = Origin(settings.init_from)
                if settings.init_with != "masks":
                    origin.model(into=model)
                if settings.init_with != "weights":
                    masks = origin.masks()
        self.task.prepare(model, self.data, self.hardware.device)
        if checkpoint is not None:
            load_weights(model, checkpoint["model"], checkpoint.get("structure", {}))
            masks = checkpoint.get("first_masks")
        return model, masks

    def _new_model(self) -> nn.Module:
        if (settings := self.settings).storage == "dense":
            return self._as_described()
        excluded = functools.partial(_excluded, settings)
        return storage.compressed_model(self._as_described, settings, self.method, excluded)

    def _as_described(self) -> nn.Module:
        settings = self.settings
        randomness.seed_all(settings.seed)
        with limits.model_within_memory(settings.model):
            model = self._part("model", offered=self.data.sizes)
        require_type("model", model, nn.Module, "a torch.nn.Module")
        trains_half = settings.trainer.steps and not settings.lora and "dtype" in settings.model
        if trains_half and any(own.dtype == torch.float16 for own in model.parameters()):
            raise InputError(
                "float16 weights cannot be trained, since small gradients round to zero. Use "
                "model.dtype=bfloat16, lora=default, or float32 with trainer.precision=fp16."
            )
        return model

    def optimizer(self, model: nn.Module) -> Optimizer:
        return build("optimizer", self.settings.optimizer, {"params": model.parameters()})

    def sparsify(
        self, model: nn.Module, optimizer: Optimizer, phase: int, masks: Masks | None = None
    ) -> Sparsifier:
        settings, steps = self.settings, len(self.phases[phase])
        method, schedule = self._method_in(phase)
        example, _ = next(self.hardware.feed([self.data.training_batch(0, 1, 0)]))
        once = not steps and _needs_no_optimizer(method, schedule)  # which keeps the masks as bits
        with about("" if steps else "with trainer.steps=0"):
            sparsifier = sparsify(
                model,
                None if once else optimizer,
                method=method,
                pattern=build_part("pattern", settings.pattern),
                algorithm=settings.algorithm,
                sparsity=settings.sparsity,
                schedule=schedule,
                allocation=storage.allocation_for(model, settings, method),
                total_steps=steps or None,
                layers=build_part("layers", settings.layers),
                exclude=_excluded(settings, model),
                masks=masks,
                calibration=self.calibration_batches(),
                loss_fn=self.loss,
                permute=settings.permute,
                example_inputs=example,
                backend=settings.backend,
                seed=settings.seed,
                memory_budget=settings.memory_budget,
                serialization=settings.serialization,
            )
            if not steps and sparsifier._context.timeline.share(0) < 1:
                sparsifier.finalize()
                raise InputError("the schedule never reaches its target. Use schedule=constant.")
        sparsifier._carrier.enabled = False  # a checkpoint holds its state already
        sparsifier._count_skipped_steps()  # the loop and the learning rate count them too
        return sparsifier

    def costly_masks(self, checkpoint: Mapping[str, Any] | None, phase: int) -> Masks | None:
        """A checkpoint's masks, where they spare a resume minutes of choosing them again."""
        settings, (method, schedule) = self.settings, self._method_in(phase)
        if checkpoint is None or method.for_dry_run() is method:
            return None
        schedule = schedules.make_schedule(schedule, method.default_schedule())
        layers = checkpoint["sparsifier"]["layers"]
        held = type(schedule) is schedules.Constant and all(x["sparse"] for x in layers.values())
        given = settings.allocation
        allocation = method.default_allocation() if given == "auto" else given
        if not held or settings.permute or allocation != "uniform":
            return None
        return {name: own["mask"] for name, own in layers.items() if "mask" in own} or None

    def training_batches(self, steps_taken: int = 0) -> Generator[Batch, None, None]:
        """This rank's part of each, on the device. Closing it ends the workers."""
        trainer = self.settings.trainer
        batches = made_ahead(self._own_batch, range(steps_taken, trainer.steps), trainer.workers)
        with contextlib.closing(batches):
            yield from self.hardware.feed(batches)

    def first_batch(self) -> Batch:
        """The same on every rank."""
        batch = self.data.training_batch(0, self.settings.trainer.batch_size, self.settings.seed)
        return next(self.hardware.feed([batch]))

    def calibration_batches(self) -> Iterator[Batch] | None:
        """The same on every rank, so that their masks are."""
        trainer, seed = self.settings.trainer, self.settings.seed + 1
        steps, passes = range(trainer.calibration_batches), trainer.accumulate
        whole = (self.data.training_batch(step, trainer.batch_size, seed) for step in steps)
        pieces = (piece(batch, index, passes) for batch in whole for index in range(passes))
        return self.hardware.feed(pieces) if steps else None

    def evaluation_batches(self, split: Split) -> Iterable[Batch]:
        """As large as those of one pass in training."""
        passes = self.settings.trainer.accumulate * self.ranks.count
        return self.data.batches(split, self.settings.trainer.batch_size // passes)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.task._measure(model, batch)[0]

    def _part(self, group: str, **options: Any) -> Any:
        if (thing := getattr(self._user_objects, group)) is not None:
            return thing
        if isinstance(node := getattr(self.settings, group), Mapping) and IN_PYTHON in node:
            raise InputError(
                f"this run's {group} was given in Python. Give wb.train {group}= again."
            )
        return build(group, node, **options)

    def _method_in(self, phase: int) -> tuple[Method, Any]:
        """With its schedule. Masks that only chose what to shrink are not needed at the end."""
        done = self.settings.shrink.sparsity is None and 0 < phase == len(self.phases) - 1
        return (Dense(), None) if done else (self.method, self._schedule)

    def _check_ranks(self) -> None:
        settings, trainer = self.settings, self.settings.trainer
        if trainer.batch_size < trainer.accumulate * self.ranks.count:
            raise InputError(
                f"trainer.batch_size counts the samples of a whole step, and {trainer.batch_size} "
                f"are too few for {trainer.accumulate} passes on each of {self.ranks.count} ranks."
            )
        needs = {"permute": settings.permute, "shrink.at": settings.shrink.times}
        needs["lora"] = bool(settings.lora)
        if self.sharded and (key := next((key for key in needs if needs[key]), None)):
            raise InputError(f"{key} needs whole weights, so use trainer.parallel=ddp.")

    def _try_batch(self, model: nn.Module) -> None:
        try:
            evaluate(self.task, model, [self.data.training_batch(0, 2, 0)], self.hardware, ALONE)
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            raise InputError(
                f"model {type(model).__name__} cannot take a batch of "
                f"{type(self.data).__name__}: {error}"
            ) from error


def _needs_no_optimizer(method: Method, schedule: Any) -> bool:
    traits, usual = method.traits(), method.default_schedule()
    constant = schedules.make_schedule(schedule, usual) == usual == schedules.Constant()
    return constant and traits.fixed and not (traits.needs_optimizer or method.straight_through)


def _callbacks(nodes: Any, in_python: Any) -> list[Any]:
    """The config's, and then those given in Python."""
    if isinstance(nodes, Mapping) and "_target_" not in nodes:
        nodes = [node for node in nodes.values() if node is not None]
    built = []
    for node in _listed(nodes):
        if not isinstance(node, Mapping) or "_target_" not in node:
            raise InputError(f"each of callbacks must have a _target_, and {node!r} has none.")
        built.append(build("callbacks", node, may_be_function=True))
    return [as_callback(callback) for callback in (*built, *_listed(in_python))]


def _listed(value: Any) -> Sequence[Any]:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def _excluded(settings: Settings, model: nn.Module) -> Any:
    """`auto` keeps the model's `head` dense, unless `layers` says what to prune."""
    if settings.exclude != "auto":
        return settings.exclude
    has_head = isinstance(getattr(model, "head", None), nn.Module)
    return "head" if has_head and settings.layers is None else None
