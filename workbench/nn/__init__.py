"""Run-time 2:4 layers, under the names that torchao.sparsity.training uses."""

from workbench.nn._semi_sparse import SemiSparseLinear
from workbench.nn._swap import (
    swap_linear_with_semi_sparse_linear,
    swap_semi_sparse_linear_with_linear,
)

__all__ = [
    "SemiSparseLinear",
    "swap_linear_with_semi_sparse_linear",
    "swap_semi_sparse_linear_with_linear",
]
