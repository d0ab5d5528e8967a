"""Changes a module's class in place, which keeps its identity, parameters and hooks."""

import functools
from typing import Any

from torch import nn

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def stock_class(module: nn.Module) -> Any:
    """The class that the module had before we changed it."""
    return getattr(module, "_stock_class", type(module))


def objection(module: nn.Module, parent: nn.Module | None) -> str | None:
    """Why a Linear's forward of ours cannot stand in for this module's, if it cannot."""
    cls = stock_class(module)
    if not isinstance(module, nn.Linear):
        return f"no kernel for {cls.__name__}"
    if cls.forward is not nn.Linear.forward or "forward" in vars(module):
        return f"{cls.__name__} has its own forward"
    if isinstance(parent, nn.MultiheadAttention):
        return "MultiheadAttention reads this weight itself"
    if nn.parameter.is_lazy(module.weight):
        return "its weight is not initialised yet"
    return None


def specialise(module: nn.Module, ours: type) -> None:
    module.__class__ = _combine(ours, stock_class(module))


def restore(module: nn.Module) -> None:
    module.__class__ = stock_class(module)


@functools.cache
def _combine(ours: type, stock: type) -> type:
    """A user's subclass stays an instance of that subclass."""
    if issubclass(ours, stock):
        return ours

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _allocate, (ours, stock), self.__getstate__()  # pickle cannot find us by name

    members = {"_stock_class": stock, "__reduce_ex__": reduce}
    return type(f"{ours.__name__}[{stock.__name__}]", (ours, stock), members)


def _allocate(ours: type, stock: type) -> nn.Module:
    return object.__new__(_combine(ours, stock))
