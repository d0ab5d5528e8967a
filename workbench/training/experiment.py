"""Builds everything that a config describes. Whatever is wrong with it surfaces here."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from workbench._build import build, build_part, not_a_group
from workbench._errors import InputError, about, require_type
from workbench.data._dataset import as_source
from workbench.data._source import Batch, Source, Split
from workbench.patterns import Channel, parse_pattern
from workbench.sparsity import methods, schedules
from workbench.sparsity.selection import refusals
from workbench.sparsity.shrink import excluded_weights, shrink
from workbench.sparsity.sparsifier import Sparsifier
from workbench.sparsity.sparsify import sparsify
from workbench.surgery.reindex import check_optimizers
from workbench.tracking.checkpoints import Checkpoint
from workbench.tracking.origin import Origin
from workbench.tracking.rebuild import load_weights
from workbench.training.callbacks import make_callbacks
from workbench.training.config.settings import Settings
from workbench.training.config.user_objects import IN_PYTHON, UserObjects
from workbench.training.learner import Learner, Switches, piece
from workbench.training.metrics.evaluation import evaluate
from workbench.training.runtime import blocks, limits, randomness
from workbench.training.runtime.hardware import Hardware
from workbench.training.runtime.ranks import ALONE, Ranks
from workbench.training.tasks import make_task


class Experiment:
    """Seeds the global generators. With a `checkpoint`, it has the shapes and the phase of that
    step, and is ready for `state.restore`."""

    def __init__(
        self,
        settings: Settings,
        hardware: Hardware,
        given: UserObjects | None = None,
        ranks: Ranks = ALONE,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.settings, self.hardware, self.ranks = settings, hardware, ranks
        given, trainer = given or UserObjects(), settings.trainer
        self._check_ranks()
        if isinstance(settings.pattern, str):
            parse_pattern(settings.pattern)  # so that a bad one is refused before anything is built
        randomness.seed_all(settings.seed)
        self.method = given.method_for(settings.method)
        self.lr_factor: Callable[[int, int], float] = build("lr_schedule", settings.lr_schedule)
        self.task = make_task(self._part("task", given, may_be_function=True))
        self.data: Source = as_source(self._part("data", given), seed=settings.seed)
        if self.task.name and self.data.task and self.task.name != self.data.task:
            raise InputError(
                f"task {self.task.name!r} does not suit {type(self.data).__name__}. "
                f"Use task={self.data.task}."
            )
        limits.require_room_for_batch(self.data.training_batch(0, 1, 0), trainer.batch_size)
        self.callbacks = make_callbacks(settings.callbacks, given.callbacks)
        if not isinstance(settings.schedule, Mapping):
            raise not_a_group("schedule", settings.schedule)
        self._schedule = build_part("schedule", settings.schedule)
        self.phase, *self.later_phases = settings.shrink.phases(trainer.horizon)

        self.first_masks: dict[str, Tensor] | None = None
        model = self._model(given, checkpoint)
        self._try_batch(model)
        self.learner = self.learner_for(model.train())
        self._full_rates = [group["lr"] for group in self.learner.optimizer.param_groups]
        wanted = trainer.eval_before and checkpoint is None
        self.dense_metrics = self.evaluate("eval") if wanted else {}
        while checkpoint and self.later_phases and self.phase.stop <= checkpoint["step"]:
            self._next_phase()
        self.sparsifier = self._sparsify(self.first_masks or self._costly_masks(checkpoint))
        if self.later_phases:
            self._check_shrinking()
        if not ranks.leads:
            randomness.seed_rank(settings.seed, ranks.rank, 0)

    def _part(self, group: str, given: UserObjects, **options: Any) -> Any:
        if (thing := getattr(given, group)) is not None:
            return thing
        if isinstance(node := getattr(self.settings, group), Mapping) and IN_PYTHON in node:
            raise InputError(
                f"this run's {group} was given in Python. Give wb.train {group}= again."
            )
        return build(group, node, **options)

    def _model(self, given: UserObjects, checkpoint: Checkpoint | None) -> nn.Module:
        """With the weights to start from, and on its device."""
        settings = self.settings
        randomness.seed_all(settings.seed)
        with limits.model_within_memory(settings.model):
            model = self._part("model", given, offered=self.data.sizes)
        require_type("model", model, nn.Module, "a torch.nn.Module")
        if given.model is not None:  # which our seed has had no part in
            self.ranks.copy_leaders([*model.parameters(), *model.buffers()])
        if settings.init_from is not None and checkpoint is None:
            with about("init_from"):
                origin = Origin(settings.init_from)
                if settings.init_with != "masks":
                    origin.model(into=model)
                if settings.init_with != "weights":
                    self.first_masks = origin.masks()
        self.task.prepare(model, self.data, self.hardware.device)
        if checkpoint is not None:
            load_weights(model, checkpoint["model"], checkpoint.get("structure", {}))
            self.first_masks = checkpoint.get("first_masks")
        if not self.sharded:
            return model.to(self.hardware.device)
        blocks.shard(model, self.hardware.device, self.ranks.count)
        return model

    @property
    def sharded(self) -> bool:
        return self.ranks.count > 1 and self.settings.trainer.parallel == "fsdp"

    def _check_ranks(self) -> None:
        settings, trainer = self.settings, self.settings.trainer
        if trainer.batch_size < trainer.accumulate * self.ranks.count:
            raise InputError(
                f"trainer.batch_size counts the samples of a whole step, and {trainer.batch_size} "
                f"are too few for {trainer.accumulate} passes on each of {self.ranks.count} ranks."
            )
        if self.sharded and (settings.permute or settings.shrink.times):
            key = "permute" if settings.permute else "shrink.at"
            raise InputError(f"{key} needs whole weights, so use trainer.parallel=ddp.")

    def learner_for(self, model: nn.Module, hardware: Hardware | None = None) -> Learner:
        trainer, ranks = self.settings.trainer, self.ranks
        optimizer = build("optimizer", self.settings.optimizer, {"params": model.parameters()})
        switches = Switches(trainer.accumulate, trainer.activation_checkpointing, trainer.compile)
        if ranks.count > 1:
            weight = self.own_samples * ranks.count / trainer.batch_size
            switches = dataclasses.replace(
                switches, replicated=not self.sharded, ranks=ranks.count, weight=weight
            )
        hardware = hardware or self.hardware
        return Learner(model, optimizer, self.task, trainer.clip_norm, hardware, switches)

    @property
    def own_samples(self) -> int:
        """This rank's, of each step."""
        return len(range(self.ranks.rank, self.settings.trainer.batch_size, self.ranks.count))

    def shrink(self) -> None:
        """Ends this phase. In the next, the method and the learning rate start afresh."""
        own = self.settings.shrink
        masks = self.sparsifier.masks() if own.sparsity is None else None
        with about("shrink"):
            shrink(
                self.sparsifier.finalize(),
                self.first_batch()[0],
                own.sparsity,
                optimizer=self.learner.optimizer,
                masks=masks,
                score=own.score,
                allocation=own.allocation,
                exclude=own.exclude,
                calibration=self._calibration(),
                loss_fn=self._loss,
            )
        self.learner.follow_model()
        self._next_phase()
        self.sparsifier = self._sparsify(None)

    def _next_phase(self) -> None:
        self.phase, self.first_masks = self.later_phases.pop(0), None
        if self.settings.shrink.sparsity is None and not self.later_phases:
            self.method, self._schedule = methods.Dense(), None  # the masks have done their work

    def set_rate(self, steps_taken: int) -> None:
        """Beyond the end of its schedule, the rate stays that of the last step."""
        within = min(steps_taken - self.phase.start, len(self.phase) - 1)
        factor = self.lr_factor(*self.sparsifier.rate_clock(within))
        for group, rate in zip(self.learner.optimizer.param_groups, self._full_rates, strict=True):
            group["lr"] = rate * factor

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

    def _costly_masks(self, checkpoint: Checkpoint | None) -> dict[str, Tensor] | None:
        """A checkpoint's masks, where they spare a resume minutes of choosing them again."""
        settings = self.settings
        if checkpoint is None or not isinstance(self.method, methods.SparseGPT | methods.MaskLLM):
            return None
        schedule = schedules.make_schedule(self._schedule, self.method.default_schedule())
        layers = checkpoint["sparsifier"]["layers"]
        held = type(schedule) is schedules.Constant and all(x["sparse"] for x in layers.values())
        if not held or settings.permute or settings.allocation != "uniform":
            return None
        return {name: own["mask"] for name, own in layers.items()}

    def _sparsify(self, masks: dict[str, Tensor] | None) -> Sparsifier:
        settings, learner = self.settings, self.learner
        example, _ = next(self.hardware.feed([self.data.training_batch(0, 1, 0)]))
        with about("" if self.phase else "with trainer.steps=0"):
            sparsifier = sparsify(
                learner.model,
                learner.optimizer,
                method=self.method,
                pattern=build_part("pattern", settings.pattern),
                algorithm=settings.algorithm,
                sparsity=settings.sparsity,
                schedule=self._schedule,
                allocation=settings.allocation,
                total_steps=len(self.phase) or None,
                layers=build_part("layers", settings.layers),
                exclude=_excluded(settings, learner.model),
                masks=masks,
                calibration=self._calibration(),
                loss_fn=self._loss,
                permute=settings.permute,
                example_inputs=example,
                backend=settings.backend,
                seed=settings.seed,
                memory_budget=settings.memory_budget,
                serialization=settings.serialization,
            )
            if not self.phase and sparsifier._context.timeline.share(0) < 1:
                sparsifier.finalize()
                raise InputError("the schedule never reaches its target. Use schedule=constant.")
        sparsifier._count_skipped_steps()  # the loop and the learning rate count them too
        return sparsifier

    def training_batches(self, steps_taken: int = 0) -> Iterator[Batch]:
        """This rank's part of each."""
        trainer, seed, ranks = self.settings.trainer, self.settings.seed, self.ranks
        steps = range(steps_taken, trainer.steps)
        whole = (self.data.training_batch(step, trainer.batch_size, seed) for step in steps)
        return self.hardware.feed(piece(batch, ranks.rank, ranks.count) for batch in whole)

    def first_batch(self) -> Batch:
        """The same on every rank."""
        batch = self.data.training_batch(0, self.settings.trainer.batch_size, self.settings.seed)
        return next(self.hardware.feed([batch]))

    def _calibration(self) -> Iterator[Batch] | None:
        """The same on every rank, so that their masks are."""
        trainer, seed = self.settings.trainer, self.settings.seed + 1
        steps, passes = range(trainer.calibration_batches), trainer.accumulate
        whole = (self.data.training_batch(step, trainer.batch_size, seed) for step in steps)
        pieces = (piece(batch, index, passes) for batch in whole for index in range(passes))
        return self.hardware.feed(pieces) if steps else None

    def _loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.task._measure(model, batch)[0]

    def evaluate(self, split: Split) -> dict[str, float]:
        trainer = self.settings.trainer
        size = trainer.batch_size // (trainer.accumulate * self.ranks.count)
        batches = self.data.batches(split, size)
        return evaluate(self.task, self.learner.model, batches, self.hardware, self.ranks)

    def _try_batch(self, model: nn.Module) -> None:
        try:
            evaluate(self.task, model, [self.data.training_batch(0, 2, 0)], self.hardware, ALONE)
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
