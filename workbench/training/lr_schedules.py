"""Each schedule is called with (steps taken, total steps), and gives the factor on the rate."""

import math
from dataclasses import dataclass

from workbench._errors import require_number
from workbench.sparsity.engine.timeline import require_duration, to_steps


@dataclass(frozen=True)
class Constant:
    """A linear rise over `warmup` (steps, or a fraction of the run), then the full rate."""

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
    """The same rise, then half a cosine down to `final` times the rate."""

    warmup: float = 0.05
    final: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("final", self.final, 0, 1)

    def _decay(self, progress: float) -> float:
        return self.final + (1 - self.final) * (1 + math.cos(math.pi * progress)) / 2
