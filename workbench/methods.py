"""The methods, for `wb.sparsify(method=...)` and for `_target_` in a config."""

from workbench.sparsity.methods.dense import Dense
from workbench.sparsity.methods.magnitude import Magnitude
from workbench.sparsity.methods.ste import SRSTE, STE

__all__ = ["SRSTE", "STE", "Dense", "Magnitude"]
