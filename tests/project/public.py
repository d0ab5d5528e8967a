"""The public modules that docs/library.md lists, and the functions and classes in them."""

import importlib
import inspect
from functools import cached_property
from types import FunctionType, MethodType

MODULES = [
    "workbench",
    *(f"workbench.{name}" for name in ("methods", "patterns", "schedules", "nn", "models", "data")),
    *(f"workbench.{name}" for name in ("tasks", "callbacks", "lr_schedules", "parity", "export")),
    "workbench.allocations",
    *(f"workbench.integrations.{name}" for name in ("transformers", "lightning")),
]
# Users are handed these, and never call their constructors.
MADE_BY_THE_LIBRARY = {"Sparsifier", "LayerView", "Layers", "Timeline"}


def functions_and_classes():
    """By full name. One that two modules export is listed under the first."""
    found = {}
    for path in MODULES:
        module = importlib.import_module(path)
        for name in sorted(module.__all__, key=str.lower):
            if callable(value := getattr(module, name)) and value not in found.values():
                found[f"{path}.{name}"] = value
    return found


def parameters(function):
    """Those that a user passes: none for an error or a protocol, and never `self`."""
    if inspect.isclass(function) and (
        issubclass(function, Exception)
        or getattr(function, "_is_protocol", False)
        or function.__name__ in MADE_BY_THE_LIBRARY
    ):
        return []
    return [p for p in inspect.signature(function).parameters.values() if p.name != "self"]


def members(cls):
    """The public methods and properties that the class itself defines."""
    own = {name: getattr(cls, name, None) for name in vars(cls) if not name.startswith("_")}
    return {
        name: value
        for name, value in own.items()
        if isinstance(value, FunctionType | MethodType | property | cached_property)
        and name not in getattr(cls, "__dataclass_fields__", ())
    }
