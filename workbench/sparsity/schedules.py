"""How sparse a run is at each step, and when its masks are chosen again.

Every duration is a number of steps (an int) or a fraction of the run (a float).
"""

import bisect
import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar

from workbench._errors import (
    InputError,
    name_of,
    require_choice,
    require_number,
    require_options,
    require_type,
)
from workbench.patterns import NM, VNM, Pattern
from workbench.sparsity.engine.timeline import Timeline, require_duration, to_steps

ShareOfStep = Callable[[int, Any], float]

# `refresh_every="auto"` is this share of the run, but no less than RigL's authors' 100 steps: what
# has grown from zero needs time, or it is the first to be dropped. A short run still gets ten.
AUTO_SHARE, _LEAST_STEPS, _LEAST_REFRESHES = 0.003, 100, 10


@dataclass(frozen=True)
class Schedule:
    """The base of the schedules, which say how sparse the model is at each step.

    Every duration is a number of steps (an int) or a fraction of the run (a float).

    Args:
        warmup: Dense steps at the start.
        refresh_every: The interval at which masks are chosen again. None is the method's own, and
            "auto" is 0.3% of the run but at least 100 steps (a tenth of a run under 1,000).
        dense_finish: Dense steps at the end.

    Example:
        >>> model = nn.Linear(8, 8)
        >>> optimizer = torch.optim.SGD(model.parameters())
        >>> sparsifier = wb.sparsify(model, optimizer, schedule=wb.schedules.Constant(warmup=100))
        >>> sparsifier.report()["weight"].sparsity  # until step 100
        0.0
    """

    _: KW_ONLY
    warmup: float = 0
    refresh_every: float | str | None = None
    dense_finish: float = 0

    _durations: ClassVar[tuple[str, ...]] = ()
    _usual_interval: ClassVar[float] = 1  # for a method that has none

    def __post_init__(self) -> None:
        for name in ("warmup", "dense_finish", *self._durations):
            require_duration(name, getattr(self, name))
        if self.refresh_every not in (None, "auto"):
            require_duration("refresh_every", self.refresh_every)
        if self.refresh_every == 0:
            raise InputError("refresh_every must be at least 1. For a fixed mask, use 'magnitude'.")

    def _timeline(self, total_steps: int | None, sparsity: float) -> Timeline:
        """sparsity: the target, over all the layers."""
        start = self._start(total_steps)
        finish = self._steps("dense_finish", total_steps)
        every = self._interval(total_steps)
        if total_steps is None and finish:
            raise InputError("dense_finish counts back from the end, so give total_steps.")
        # With no dense finish, a warm-up may last the whole run: train dense, then prune once.
        if total_steps is not None and start + finish > total_steps - bool(finish):
            raise InputError(
                f"warmup ({start} steps) and dense_finish ({finish} steps) leave no sparse step "
                f"in a run of {total_steps}."
            )
        end = total_steps - finish if total_steps and finish else None
        return self._shape(Timeline(total_steps, start, every, end), sparsity)

    def _interval(self, total_steps: int | None) -> int:
        if self.refresh_every != "auto":
            return self._steps("refresh_every", total_steps)
        if total_steps is None:
            raise InputError("refresh_every='auto' follows the run's length, so give total_steps.")
        least = min(_LEAST_STEPS, total_steps // _LEAST_REFRESHES)
        return max(least, to_steps("refresh_every", AUTO_SHARE, total_steps))

    def _start(self, total_steps: int | None) -> int:
        return self._steps("warmup", total_steps)

    def _shape(self, plain: Timeline, sparsity: float) -> Timeline:
        return plain

    def _steps(self, name: str, total_steps: int | None) -> int:
        return to_steps(name, getattr(self, name), total_steps)

    def _objection(self, pattern: Pattern) -> str | None:
        return None


@dataclass(frozen=True)
class Constant(Schedule):
    """Holds the target sparsity throughout.

    Args:
        warmup, refresh_every, dense_finish: As in `Schedule`.

    Example:
        >>> schedule = wb.schedules.Constant(warmup=0.1)  # dense for the first tenth of the run
    """

    warmup: float = 0
    refresh_every: float | str | None = None
    dense_finish: float = 0


@dataclass(frozen=True)
class OneShot(Schedule):
    """Trains dense, and then prunes to the target sparsity at once.

    Args:
        at: When to prune. With 1.0, that is after the last step.
        warmup, refresh_every, dense_finish: As in `Schedule`.

    Example:
        >>> schedule = wb.schedules.OneShot(at=1000)  # after 1,000 steps
    """

    at: float = 0.5

    _durations = ("at",)

    def _start(self, total_steps: int | None) -> int:
        at = self._steps("at", total_steps)
        if total_steps is not None and at > total_steps:
            raise InputError(f"at={at} lies beyond the run's {total_steps} steps.")
        return max(at, super()._start(total_steps))


@dataclass(frozen=True)
class _Ending(Schedule):
    end: float = 0.75

    _durations = ("end",)

    def _span(self, plain: Timeline) -> int:
        """The steps from the warm-up to `end`."""
        end = self._steps("end", plain.total)
        if end <= plain.start:
            raise InputError(f"end (step {end}) must come after warmup ({plain.start} steps).")
        return end - plain.start

    def _span_to_target(self, plain: Timeline) -> int:
        span = self._span(plain)
        last = plain.total if plain.end is None else plain.end - 1
        if last is not None and plain.start + span > last:
            raise InputError(
                f"the target sparsity would be reached at step {plain.start + span}, but the last "
                f"sparse step is {last}. Give the schedule an earlier `end`."
            )
        return span


@dataclass(frozen=True)
class Linear(_Ending):
    """Raises the sparsity at an even pace, by one stair at each refresh.

    Args:
        end: When the target is reached.
        initial: The share of the target sparsity to start from.
        warmup, refresh_every, dense_finish: As in `Schedule`.

    Example:
        >>> schedule = wb.schedules.Linear(end=0.5, refresh_every=0.1)  # in five stairs
    """

    initial: float = 0.0

    _power: ClassVar[int] = 1
    _usual_interval = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("initial", self.initial, 0, 1)

    def _shape(self, plain: Timeline, sparsity: float) -> Timeline:
        span = self._span_to_target(plain)

        def curve(step: int) -> float:
            done = step - plain.start
            left = 0 if done >= span else 1 - (done - done % plain.refresh_every) / span
            return 1 - (1 - self.initial) * left**self._power

        return replace(plain, curve=curve, gradual=True)


@dataclass(frozen=True)
class Cubic(Linear):
    """Raises the sparsity fast at first, and slowly near the target. Zhu & Gupta 2017.

    Args:
        end: When the target is reached.
        initial: The share of the target sparsity to start from.
        warmup, refresh_every, dense_finish: As in `Schedule`.

    Example:
        >>> schedule = wb.schedules.Cubic(warmup=0.1, end=0.8)  # from 10% to 80% of the run
    """

    _power = 3


@dataclass(frozen=True)
class Cosine(_Ending):
    """Holds the target sparsity, while a dynamic method moves ever fewer weights.

    Args:
        end: When the drop fraction, falling along half a cosine, reaches zero. From then on no
            method moves its masks (Evci et al. 2020).
        warmup, refresh_every, dense_finish: As in `Schedule`.

    Example:
        >>> schedule = wb.schedules.Cosine(end=0.75, refresh_every=100)  # as RigL was published
    """

    def _shape(self, plain: Timeline, sparsity: float) -> Timeline:
        span = self._span(plain)

        def factor(step: int) -> float:
            return (1 + math.cos(math.pi * min(1, (step - plain.start) / span))) / 2

        return replace(plain, freeze=plain.start + span, drop_factor=factor)


@dataclass(frozen=True)
class StepDown(_Ending):
    """Reaches N:M by keeping M - 1, M / 2, M / 4 ... of each group in turn. Kao et al. 2022.

    Args:
        end: When N is reached. The stages before it are equally long.
        warmup, refresh_every, dense_finish: As in `Schedule`.

    Example:
        >>> schedule = wb.schedules.StepDown(end=0.6)  # for 1:8: 7:8, 4:8, 2:8 and then 1:8
    """

    def _objection(self, pattern: Pattern) -> str | None:
        return None if isinstance(pattern, NM | VNM) else "it steps down the N of an N:M pattern"

    def _shape(self, plain: Timeline, sparsity: float) -> Timeline:
        span = self._span_to_target(plain)

        def curve(step: int) -> float:  # never 0, which is dense
            return min(1, (step - plain.start + 0.001) / span)

        return replace(plain, curve=curve, gradual=True, ease=_stepped)


def _stepped(pattern: Any, progress: float) -> Pattern:
    widest = 4 if isinstance(pattern, VNM) else pattern.m
    halves = (widest >> times for times in range(1, widest.bit_length()))
    ladder = [*(n for n in dict.fromkeys((widest - 1, *halves)) if n > pattern.n), pattern.n]
    return replace(pattern, n=ladder[int(progress * (len(ladder) - 1))])


@dataclass(frozen=True)
class Alternating(Schedule):
    """Trains sparse and dense in turn, with a longer phase of each to close. Peste et al. 2021.

    Args:
        sparse, dense: The length of each sparse phase, and of each dense one.
        last_dense, last_sparse: The lengths of the two closing phases.
        warmup, refresh_every, dense_finish: As in `Schedule`.

    Example:
        >>> schedule = wb.schedules.Alternating(sparse=500, dense=250)  # in steps
    """

    sparse: float = 0.05
    dense: float = 0.05
    last_dense: float = 0.1
    last_sparse: float = 0.15
    _: KW_ONLY
    warmup: float = 0.1

    _durations = ("sparse", "dense", "last_dense", "last_sparse")

    def _shape(self, plain: Timeline, sparsity: float) -> Timeline:
        sparse, dense, last_dense, last_sparse = (
            self._steps(name, plain.total) for name in self._durations
        )
        if not (sparse and dense and last_sparse):
            raise InputError("sparse, dense and last_sparse must each be at least 1 step.")
        last_pruning = _last_step(plain, "alternating") - last_sparse

        def curve(step: int) -> float:
            if step >= last_pruning - last_dense:
                return float(step >= last_pruning)
            return float((step - plain.start) % (sparse + dense) < sparse)

        return replace(plain, curve=curve)


@dataclass(frozen=True)
class Rounds(Schedule):
    """Prunes in rounds of equal length, from a dense one to the target. Frankle & Carbin 2019.

    Args:
        rate: The share of the remaining weights that each new round removes.
        warmup, refresh_every, dense_finish: As in `Schedule`.

    Example:
        >>> schedule = wb.schedules.Rounds(rate=0.5)  # for 87.5%: dense, 50%, 75% and 87.5%
    """

    rate: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("rate", self.rate, 0.001, 0.999)

    def _shape(self, plain: Timeline, sparsity: float) -> Timeline:
        prunings = max(1, math.ceil(math.log1p(-sparsity) / math.log1p(-self.rate) - 1e-9))
        steps = _last_step(plain, "rounds") - plain.start
        if steps <= prunings:
            raise InputError(
                f"removing {self.rate:.0%} at a time takes {prunings + 1} rounds to reach "
                f"{sparsity:.1%}, and there are only {steps} steps. Raise the rate or the steps."
            )
        starts = [plain.start + steps * done // (prunings + 1) for done in range(1, prunings + 1)]

        def curve(step: int) -> float:
            done = bisect.bisect_right(starts, step)
            if done in (0, prunings):
                return float(done > 0)
            return (1 - (1 - self.rate) ** done) / sparsity

        return replace(plain, curve=curve, gradual=True)


@dataclass(frozen=True)
class FromFunction(Schedule):
    """`function(step, total_steps)` gives the share of the target sparsity that is due. Steps
    beyond the run keep its last value."""

    function: ShareOfStep

    def _shape(self, plain: Timeline, sparsity: float) -> Timeline:
        def curve(step: int) -> float:
            share = self.function(min(step, plain.total or step), plain.total)
            share = float(share) if isinstance(share, bool) else share
            require_number(f"schedule {name_of(self.function)} at step {step}", share, 0, 1)
            return float(share)

        for step in range((plain.total or 0) + 1):  # so that a bad value is refused before training
            curve(step)
        return replace(plain, curve=curve, gradual=True)


def _last_step(plain: Timeline, name: str) -> int:
    if plain.total is None:
        raise InputError(f"schedule {name!r} counts back from the end, so give total_steps.")
    return plain.end or plain.total


BY_NAME: dict[str, Callable[[], Schedule]] = {
    "constant": Constant,
    "one_shot": OneShot,
    "linear": Linear,
    "cubic": Cubic,
    "cosine": Cosine,
    "step_down": StepDown,
    "alternating": Alternating,
    "rounds": Rounds,
}
Spelling = str | Mapping[str, Any] | Schedule | ShareOfStep | None


def make_schedule(given: Spelling, own: Schedule) -> Schedule:
    """`own` is the method's. It serves if none is given, and a mapping changes its options."""
    schedule: Any = given
    if given is None or given == "auto":
        schedule = own
    elif isinstance(given, str):
        require_choice("schedule", given, [*BY_NAME, "auto"])
        schedule = BY_NAME[given]()
    elif isinstance(given, Mapping):
        require_options(type(own), given, "schedule.")
        schedule = replace(own, **{key: value for key, value in given.items() if value is not None})
    elif callable(given) and not isinstance(given, type):
        schedule = FromFunction(given)
    require_type(
        "schedule", schedule, Schedule, "a name, a function or an object from wb.schedules"
    )
    interval = schedule.refresh_every or own.refresh_every or schedule._usual_interval
    return replace(schedule, refresh_every=interval)
