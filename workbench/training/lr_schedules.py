"""Each schedule is called with (steps taken, total steps), and gives the factor on the rate."""

import math
from dataclasses import dataclass

from workbench._errors import require_number
from workbench.sparsity.engine.timeline import require_duration, to_steps


@dataclass(frozen=True)
class Constant:
    """Raises the learning rate in a straight line, and then holds it.

    Called with the steps taken and the steps in all, it returns the factor on the optimizer's rate.

    Args:
        warmup: The length of the rise. An int is steps, and a float a fraction of the run.

    Example:
        >>> from workbench.lr_schedules import Constant
        >>> [Constant(warmup=2)(step, 10) for step in range(3)]
        [0.5, 1.0, 1.0]
    """

    warmup: float = 0

    def __post_init__(self) -> None:
        require_duration("warmup", self.warmup)

    def __call__(self, step: int, total_steps: int) -> float:
        warmup = to_steps("warmup", self.warmup, total_steps)
        if step < warmup:
            return (step + 1) / warmup
        return self._decay((step - warmup) / max(1, total_steps - warmup))

    def _decay(self, progress: float) -> float:
        return 1.0


@dataclass(frozen=True)
class Cosine(Constant):
    """Raises the learning rate as `Constant` does, and then lowers it along half a cosine.

    Args:
        warmup: The length of the rise. An int is steps, and a float a fraction of the run.
        final: The factor on the rate at the end of the run.

    Example:
        >>> from workbench.lr_schedules import Cosine
        >>> [Cosine(warmup=0, final=0.5)(step, 10) for step in (0, 5, 10)]
        [1.0, 0.75, 0.5]
    """

    warmup: float = 0.05
    final: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("final", self.final, 0, 1)

    def _decay(self, progress: float) -> float:
        return self.final + (1 - self.final) * (1 + math.cos(math.pi * progress)) / 2
