"""The schedules, for `wb.sparsify(schedule=...)` and for `_target_` in a config."""

from workbench.sparsity.schedules import (
    Alternating,
    Constant,
    Cosine,
    Cubic,
    Linear,
    OneShot,
    Rounds,
    Schedule,
    StepDown,
)

__all__ = [
    "Alternating",
    "Constant",
    "Cosine",
    "Cubic",
    "Linear",
    "OneShot",
    "Rounds",
    "Schedule",
    "StepDown",
]
