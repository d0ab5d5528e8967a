"""A schedule in whole steps: pure functions of the number of optimizer steps already taken."""

import functools
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from workbench._errors import InputError
from workbench.patterns import Pattern
from workbench.patterns._eased import eased


def require_duration(name: str, duration: Any) -> None:
    """Refuses an option that is neither a number of steps nor a fraction of the run.

    Args:
        name: What to call the option in the error.
        duration: An int from 0, or a float from 0.0 to 1.0.

    Example:
        >>> wb.methods.require_duration("warmup", 0.1)
    """
    steps = isinstance(duration, numbers.Integral) and not isinstance(duration, bool)
    if not ((steps and duration >= 0) or (isinstance(duration, float) and 0 <= duration <= 1)):
        raise InputError(
            f"{name} must be a whole number of steps, or a fraction of the run from 0.0 to 1.0, "
            f"not {duration!r}."
        )


def to_steps(name: str, duration: float, total_steps: int | None) -> int:
    """An int counts steps. A float is a fraction of the run, and at least one step unless zero."""
    require_duration(name, duration)
    if not isinstance(duration, float) or duration == 0:
        return int(duration)
    if total_steps is None:
        raise InputError(f"{name}={duration} is a fraction of the run, so give total_steps.")
    return max(1, round(duration * total_steps))


@dataclass(frozen=True)
class Timeline:
    """A schedule in whole steps, which a method finds in `layer.timeline`.

    Attributes:
        total: The length of the run, if it is known.
        start: The step at which the dense warm-up ends.
        refresh_every: The steps from one refresh to the next.
        end: The step at which the dense finish begins, if there is one.
        gradual: Whether `share` may lie between 0 and 1.
        freeze: The step at which refreshes stop, if they do.
        drop_factor: For a step, the factor on a dynamic method's drop fraction.

    Example:
        >>> class Late(wb.methods.Method):
        ...     def stays_dense(self, layers):
        ...         return layers.step < layers.timeline.steps("delay", 0.1)
    """

    total: int | None
    start: int
    refresh_every: int
    end: int | None = None
    curve: Callable[[int], float] | None = None  # the share in between, if it is not always 1
    gradual: bool = False
    ease: Callable[[Pattern, float], Pattern] = eased
    freeze: int | None = None
    drop_factor: Callable[[int], float] = lambda step: 1.0

    def steps(self, name: str, duration: float, of: int | None = None) -> int:
        """The option `name` in steps. A float is a fraction of the run, or `of` so many steps."""
        return to_steps(name, duration, of or self.total)

    def share(self, step: int) -> float:
        """How much of the target sparsity is due: 0 is dense, and 1 all of it."""
        if step < self.start or (self.end is not None and step >= self.end):
            return 0.0
        return 1.0 if self.curve is None else self.curve(step)

    def pattern(self, step: int, target: Pattern) -> Pattern:
        """The pattern that is due at this step. While dense, the target."""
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
        """Whether masks are chosen again after this step."""
        moving = self.freeze is None or step < self.freeze
        return moving and (step - self.start) % self.refresh_every == 0

    def dense_phase(self, step: int) -> str:
        """What to call the phase of a layer that is dense."""
        if self.end is not None and step >= self.end:
            return "dense finish"
        return "dense warm-up" if step <= self.start else "dense phase"
