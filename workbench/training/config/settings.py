"""The keys of a config and their checks. Each group is checked by building it, in experiment.py."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from itertools import pairwise
from typing import Any

from workbench._errors import (
    InputError,
    about,
    require_choice,
    require_int,
    require_number,
    require_options,
    require_type,
)
from workbench.sparsity.engine.timeline import check_duration, to_steps
from workbench.sparsity.shrink import ALLOCATIONS, SCORES
from workbench.tracking.wandb_mirror import WandbSettings
from workbench.training.config.yaml_values import is_users_own


@dataclass(frozen=True)
class TrainerSettings:
    steps: int
    batch_size: int
    schedule_steps: int | None = None
    accumulate: int = 1
    clip_norm: float | None = None
    calibration_batches: int = 8
    device: str = "cpu"
    precision: str = "fp32"
    activation_checkpointing: bool = False
    compile: bool | str = False
    parallel: str = "ddp"
    threads: int | None = None
    log_every: float | None = None
    eval_every: float | None = None
    eval_before: bool = False
    snapshot_every: float | None = None
    snapshots_kept: int = 100
    snapshot_megabytes: float = 500
    checkpoint_every: float | None = None
    checkpoints_kept: int = 2
    compare_dense: bool = True
    progress: bool = True

    def __post_init__(self) -> None:
        require_int("steps", self.steps, least=0, most=10**9)
        if self.schedule_steps is not None:
            require_int("schedule_steps", self.schedule_steps, most=self.steps)
        for key in ("batch_size", "accumulate", "checkpoints_kept"):
            require_int(key, getattr(self, key), most=10**7)
        require_choice("parallel", self.parallel, ["ddp", "fsdp"])
        require_type(
            "compile",
            self.compile,
            bool | str,
            "true, false, reduce-overhead or the name of a compiler",
        )
        require_int("calibration_batches", self.calibration_batches, least=0, most=10**5)
        require_int("snapshots_kept", self.snapshots_kept, least=2)
        require_number("snapshot_megabytes", self.snapshot_megabytes)
        if self.clip_norm is not None:
            require_number("clip_norm", self.clip_norm, least=1e-12)
        if self.threads is not None:
            require_int("threads", self.threads, most=1024)
        for key, value in vars(self).items():
            if key.endswith("_every") and value is not None:
                check_duration(key, value)
        for key in ("activation_checkpointing", "eval_before", "compare_dense", "progress"):
            require_type(key, getattr(self, key), bool, "true or false")

    @property
    def horizon(self) -> int:
        """The steps that a fraction of the run is a fraction of."""
        return self.schedule_steps or self.steps

    def due(self, every: float | None, step: int) -> bool:
        """Everything is due at the last step. With an interval of 0 or null, only then."""
        interval = to_steps("interval", every or 0, self.horizon) or self.steps
        return step % interval == 0 or step == self.steps


@dataclass(frozen=True)
class ShrinkSettings:
    at: float | list[float] | None = None
    sparsity: float | None = None  # with none, the run's own `channel` masks choose
    score: str = "l1"
    allocation: str = "uniform"
    exclude: Any = None

    def __post_init__(self) -> None:
        require_choice("score", self.score, SCORES)
        require_choice("allocation", self.allocation, ALLOCATIONS)
        if self.sparsity is not None:
            require_number("sparsity", self.sparsity, 0, 1)
            if not self.times:
                raise InputError("sparsity needs a time to act at, such as shrink.at=0.5.")

    @property
    def times(self) -> list[float]:
        return [] if self.at is None else self.at if isinstance(self.at, list) else [self.at]

    def phases(self, steps: int) -> list[range]:
        """The steps between one shrinking and the next, counted from 0."""
        ends = [0, *(to_steps("shrink.at", time, steps) for time in self.times), steps]
        phases = [range(*pair) for pair in pairwise(ends)]
        if self.times and not all(phases):
            raise InputError(
                f"shrink.at must rise, and lie between steps 1 and {steps - 1}, not {self.at}."
            )
        return phases


@dataclass(frozen=True)
class Settings:
    """A default here is what a stored config.yaml means if it lacks the key."""

    model: dict[str, Any]
    data: dict[str, Any]
    task: dict[str, Any]
    method: dict[str, Any]
    schedule: dict[str, Any]
    optimizer: dict[str, Any]
    lr_schedule: dict[str, Any]
    trainer: TrainerSettings
    wandb: WandbSettings
    name: str
    pattern: Any
    sparsity: float | None = None
    algorithm: str | None = None
    allocation: str = "uniform"
    permute: bool = False
    shrink: ShrinkSettings = ShrinkSettings()
    layers: Any = None
    exclude: Any = None
    backend: str = "auto"
    memory_budget: Any = None
    serialization: Any = None
    seed: int = 0
    out: str | None = None
    resume: str | None = None
    init_from: str | None = None
    init_with: str = "weights"
    callbacks: Any = None
    trust: bool = False

    def __post_init__(self) -> None:
        require_int("seed", self.seed, least=0, most=2**63 - 1)
        require_type("name", self.name, str, "text")
        require_type("trust", self.trust, bool, "true or false")
        require_type("out", self.out, str | None, "the path of a folder")
        require_type("resume", self.resume, str | None, "the path of a run directory")
        require_type("init_from", self.init_from, str | None, "the path of a run, or RUN@STEP")
        require_choice("init_with", self.init_with, ["weights", "masks", "both"])
        if self.init_from is None and self.init_with != "weights":
            raise InputError(
                f"init_with={self.init_with} needs a run to take them from: init_from."
            )


def read_settings(config: Mapping[str, Any]) -> Settings:
    nested = {"trainer": TrainerSettings, "wandb": WandbSettings, "shrink": ShrinkSettings}
    config = {"shrink": {}, **config}
    _require_finite(config, "", ours=True)
    inner = {key: _fill(cls, config.get(key), f"{key}.") for key, cls in nested.items()}
    return _fill(Settings, {**config, **inner}, "")


def _require_finite(value: Any, key: str, ours: bool) -> None:
    """Infinity may mean something to a user's own class."""
    if isinstance(value, Mapping):
        ours &= not is_users_own(value)
        for name, own in value.items():
            _require_finite(own, f"{key}.{name}".lstrip("."), ours)
    elif isinstance(value, list | tuple):
        for own in value:
            _require_finite(own, key, ours)
    elif isinstance(value, float) and (math.isnan(value) or (ours and math.isinf(value))):
        raise InputError(f"{key} must be a finite number, not {value}.")


def _fill(cls: Any, values: Any, prefix: str) -> Any:
    require_type(prefix.rstrip("."), values, Mapping, "a mapping of keys to values")
    require_options(cls, values, prefix)
    for field in fields(cls):
        if field.default is MISSING and field.name not in values:
            raise InputError(f"the config lacks the key {prefix}{field.name}.")
    with about(prefix.rstrip(".")):
        return cls(**values)
