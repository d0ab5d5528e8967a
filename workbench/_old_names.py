"""Lets pickle find what a released version named: a pickled model holds module paths."""

import pkgutil
import sys
from types import ModuleType

_LAYERS = ("Linear", "Conv1D", "Convolution", "TransposedConvolution", "Attention")
_BACKENDS = ("auto", "cpu", "cutlass", "cusparselt", "masked")

# By the old module: today's, and all the names that a pickle can hold.
MOVED = {
    "nn._accelerated": ("nn.modules.accelerated", [f"Sparse{layer}" for layer in _LAYERS]),
    "nn._backward": ("nn.ops.backward", ["BackwardRule"]),
    "nn._link": ("nn.dispatch.cache", ["Link"]),
    "nn._reclass": ("nn.modules.reclass", ["_allocate"]),
    "nn._semi_sparse": (
        "nn.modules.semi_sparse",
        ["SemiSparseLinear", "SemiSparseActivationLinear", "_keep_parent_unfused"],
    ),
    "nn._setup": ("nn.ops.config", ["Setup"]),
    "nn._slicing": ("nn.slicing.request", ["Slicing"]),
    "nn._sparsify": ("nn.ops.semi_structured", [f"SemiSparseTensor_{name}" for name in _BACKENDS]),
    "sparsity.hooks": ("sparsity.engine.hooks", ["LoadHook"]),
    "sparsity.methods.method": ("methods", ["Method"]),
    "sparsity.report": ("sparsity.stats.report", ["LayerReport", "Report"]),
}
_RENAMED = {"Link": "DispatchCache", "Setup": "LayerConfig"}


def register() -> None:
    for old, (new, names) in MOVED.items():
        alias = sys.modules[f"workbench.{old}"] = ModuleType(f"workbench.{old}")
        for name in names:
            vars(alias)[name] = pkgutil.resolve_name(f"workbench.{new}:{_RENAMED.get(name, name)}")
