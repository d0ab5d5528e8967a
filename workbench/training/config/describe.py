"""Turns a method or a schedule back into the config node that would build it."""

import functools
import inspect
import re
from typing import Any

from workbench.patterns import Pattern
from workbench.sparsity.methods import FromFunction, Method
from workbench.sparsity.schedules import Schedule


def describe(thing: Any) -> Any:
    """A method, a schedule or one of their options as a config node. What cannot be imported by
    its name, such as a lambda, is only named."""
    if thing is None or isinstance(thing, bool | int | float | str):
        return thing
    if isinstance(thing, list | tuple):
        return list(map(describe, thing))
    if isinstance(thing, functools.partial):
        return describe(thing.func) | {key: describe(v) for key, v in thing.keywords.items()}
    if inspect.isroutine(thing):
        return {"_target_": f"{thing.__module__}.{thing.__qualname__}"}
    if isinstance(thing, FromFunction):
        return describe(thing.function)
    if not (
        isinstance(thing, Method | Schedule | Pattern)
        or (callable(thing) and hasattr(thing, "__dict__"))
    ):
        return repr(thing)
    cls = type(thing)
    module = re.sub(
        r"^workbench\.sparsity\.(methods|schedules|allocations).*", r"workbench.\1", cls.__module__
    )
    module = "workbench.methods" if cls is Method else module
    module = re.sub(r"^(workbench\.patterns).*", r"\1", module)
    options = {key: describe(v) for key, v in vars(thing).items() if not key.startswith("_")}
    return {"_target_": f"{module}.{cls.__qualname__}", **options}
