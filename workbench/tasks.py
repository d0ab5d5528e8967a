"""The tasks, for `_target_` in a config."""

from workbench.training.tasks import Classification, NextToken

__all__ = ["Classification", "NextToken"]
