"""The learning-rate schedules, for `_target_` in a config."""

from workbench.training.lr_schedules import Constant, Cosine

__all__ = ["Constant", "Cosine"]
