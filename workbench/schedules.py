"""The schedules, for `wb.sparsify(schedule=...)` and for `_target_` in a config."""

from workbench.sparsity.schedules import Constant

__all__ = ["Constant"]
