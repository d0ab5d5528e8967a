"""Sparse training on real sparse kernels. docs/library.md lists what is public."""

import importlib
from typing import TYPE_CHECKING, Any

from workbench import methods, nn, patterns, schedules
from workbench._errors import (
    BackendError,
    InputError,
    TrainingError,
    WorkbenchError,
    WorkbenchWarning,
)
from workbench._version import __version__
from workbench.patterns import check_mask, make_mask
from workbench.sparsity.registry import add_supported_layer
from workbench.sparsity.sparsifier import Sparsifier
from workbench.sparsity.sparsify import sparsify

if TYPE_CHECKING:
    from workbench.tracking.run import Run, load_run
    from workbench.training.launch import train

# These need more than torch and numpy, so they load on first use.
_LAZY = {
    "Run": "workbench.tracking.run",
    "load_run": "workbench.tracking.run",
    "train": "workbench.training.launch",
}

__all__ = [
    "BackendError",
    "InputError",
    "Run",
    "Sparsifier",
    "TrainingError",
    "WorkbenchError",
    "WorkbenchWarning",
    "__version__",
    "add_supported_layer",
    "check_mask",
    "load_run",
    "make_mask",
    "methods",
    "nn",
    "patterns",
    "schedules",
    "sparsify",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
