"""The allocations that take options, for `wb.sparsify(allocation=...)` and `_target_`."""

from workbench.sparsity.allocations import LAMP, OWL

__all__ = ["LAMP", "OWL"]
