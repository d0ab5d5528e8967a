"""Lets pickle find what a released version named: a pickled model holds module paths."""

import pkgutil
import sys
from types import ModuleType

# By the old module: today's, and the names that have changed.
_MOVED = {
    "nn._backward": ("nn.ops.backward", {}),
    "nn._accelerated": ("nn.modules.accelerated", {}),
    "nn._link": ("nn.dispatch.cache", {"Link": "DispatchCache"}),
    "nn._reclass": ("nn.modules.reclass", {}),
    "nn._relu2": ("nn.modules.relu2", {}),
    "nn._semi_sparse": ("nn.modules.semi_sparse", {}),
    "nn._setup": ("nn.dispatch.layer_config", {"Setup": "LayerConfig"}),
    "nn._slicing": ("nn.slicing.request", {}),
    "sparsity.hooks": ("sparsity.engine.hooks", {}),
    "sparsity.methods.method": ("sparsity.interface.method", {}),
    "sparsity.report": ("sparsity.stats.report", {}),
}


def register() -> None:
    for old, (new, renamed) in _MOVED.items():
        today = vars(pkgutil.resolve_name(f"workbench.{new}"))
        alias = sys.modules[f"workbench.{old}"] = ModuleType(f"workbench.{old}")
        vars(alias).update({name: x for name, x in today.items() if not name.startswith("__")})
        vars(alias).update({name: today[renamed[name]] for name in renamed})
