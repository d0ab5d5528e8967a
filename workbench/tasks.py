"""The tasks, for `_target_` in a config. docs/extending.md shows how to write one."""

from workbench.training.distillation import Distillation
from workbench.training.tasks import Classification, NextToken, Regression, Task, predict

__all__ = ["Classification", "Distillation", "NextToken", "Regression", "Task", "predict"]
