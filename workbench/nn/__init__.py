"""Run-time 2:4 layers, under the names of torchao.sparsity.training, and products in slices."""

from workbench.nn._semi_sparse import SemiSparseActivationLinear, SemiSparseLinear
from workbench.nn._serialized import serialized_matmul
from workbench.nn._sparsify import semi_structured_sparsify
from workbench.nn._swap import (
    swap_linear_with_semi_sparse_linear,
    swap_semi_sparse_linear_with_linear,
)

__all__ = [
    "SemiSparseActivationLinear",
    "SemiSparseLinear",
    "semi_structured_sparsify",
    "serialized_matmul",
    "swap_linear_with_semi_sparse_linear",
    "swap_semi_sparse_linear_with_linear",
]
