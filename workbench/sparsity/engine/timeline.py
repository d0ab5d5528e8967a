"""A schedule in whole steps: pure functions of the number of optimizer steps already taken."""

import functools
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from workbench._errors import InputError
from workbench.patterns import Pattern
from workbench.patterns._eased import eased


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
    total: int | None
    start: int  # the dense warm-up ends
    refresh_every: int
    end: int | None = None  # the dense finish begins
    curve: Callable[[int], float] | None = None  # the share in between, if it is not always 1
    gradual: bool = False  # whether the share may lie between 0 and 1
    ease: Callable[[Pattern, float], Pattern] = eased
    freeze: int | None = None  # masks stop moving
    drop_factor: Callable[[int], float] = lambda step: 1.0

    def share(self, step: int) -> float:
        """How much of the target sparsity is due: 0 is dense, and 1 all of it."""
        if step < self.start or (self.end is not None and step >= self.end):
            return 0.0
        return 1.0 if self.curve is None else self.curve(step)

    def pattern(self, step: int, target: Pattern) -> Pattern:
        """While dense, the target."""
        return self.ease(target, self.share(step) or 1.0)

    def changes(self, step: int, target: Pattern) -> bool:
        """Whether the sparsity due differs from that of one step earlier."""
        before, now = self.share(step - 1), self.share(step)
        if before == now or not (before and now):
            return before != now
        return self.ease(target, before) != self.ease(target, now)

    @functools.cached_property
    def rises(self) -> list[int]:
        """The steps of the run at which the sparsity goes up."""
        steps = range(1, (self.total or 0) + 1)
        return [step for step in steps if self.share(step) > self.share(step - 1)]

    def refreshes(self, step: int) -> bool:
        moving = self.freeze is None or step < self.freeze
        return moving and (step - self.start) % self.refresh_every == 0

    def dense_phase(self, step: int) -> str:
        """What to call the phase of a layer that is dense."""
        if self.end is not None and step >= self.end:
            return "dense finish"
        return "dense warm-up" if step <= self.start else "dense phase"
