"""When a run is sparse, and when its masks are chosen again: pure functions of the step."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from workbench._errors import InputError, require_choice, require_options, require_type

Phase = Literal["dense warm-up", "sparse", "dense finish"]


def check_duration(name: str, duration: Any) -> None:
    steps = isinstance(duration, numbers.Integral) and not isinstance(duration, bool)
    if not ((steps and duration >= 0) or (isinstance(duration, float) and 0 <= duration <= 1)):
        raise InputError(
            f"{name} must be a whole number of steps, or a fraction of the run from 0.0 to 1.0, "
            f"not {duration!r}."
        )


def to_steps(name: str, duration: float, total_steps: int | None) -> int:
    """An int counts steps. A float is a fraction of the run, and at least one step unless zero."""
    check_duration(name, duration)
    if not isinstance(duration, float) or duration == 0:
        return int(duration)
    if total_steps is None:
        raise InputError(f"{name}={duration} is a fraction of the run, so give total_steps.")
    return max(1, round(duration * total_steps))


@dataclass(frozen=True)
class Timeline:
    """A schedule in whole steps. `step` is the number of optimizer steps already taken."""

    start: int
    refresh_every: int
    end: int | None

    def phase(self, step: int) -> Phase:
        if step < self.start:
            return "dense warm-up"
        return "dense finish" if self.end is not None and step >= self.end else "sparse"

    def refreshes(self, step: int) -> bool:
        return (step - self.start) % self.refresh_every == 0


@dataclass(frozen=True)
class Constant:
    """Sparse throughout, apart from an optional dense `warmup` and `dense_finish`.

    A method that moves its masks chooses them again every `refresh_every`. Each option is a number
    of steps (an int) or a fraction of the run (a float).
    """

    warmup: float = 0
    refresh_every: float = 1
    dense_finish: float = 0

    def __post_init__(self) -> None:
        for name, duration in vars(self).items():
            check_duration(name, duration)
        if not self.refresh_every:
            raise InputError("refresh_every must be at least 1. For a fixed mask, use 'magnitude'.")

    def _timeline(self, total_steps: int | None) -> Timeline:
        start = to_steps("warmup", self.warmup, total_steps)
        finish = to_steps("dense_finish", self.dense_finish, total_steps)
        every = to_steps("refresh_every", self.refresh_every, total_steps)
        if total_steps is None:
            if finish:
                raise InputError("dense_finish counts back from the end, so give total_steps.")
            return Timeline(start, every, None)
        # With no dense finish, a warm-up may last the whole run: train dense, then prune once.
        if start + finish > total_steps - bool(finish):
            raise InputError(
                f"warmup ({start} steps) and dense_finish ({finish} steps) leave no sparse step "
                f"in a run of {total_steps}."
            )
        return Timeline(start, every, total_steps - finish if finish else None)


def make_schedule(schedule: str | Mapping[str, Any] | Constant | None) -> Constant:
    if isinstance(schedule, str):
        require_choice("schedule", schedule, ["constant"])
    if schedule is None or isinstance(schedule, str):
        return Constant()
    if isinstance(schedule, Mapping):
        require_options(Constant, schedule, "schedule.")
        return Constant(**schedule)
    require_type("schedule", schedule, Constant, "a name or an object from wb.schedules")
    return schedule
