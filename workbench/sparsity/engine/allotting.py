"""Finds the allocation that `wb.sparsify` is to use, and calls one that is a function."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from workbench._errors import InputError, name_of, require_choice, require_number
from workbench.patterns._protocol import Pattern, is_adjustable
from workbench.sparsity.allocations import LAMP, OWL
from workbench.sparsity.engine.sparse_param import SparseParam
from workbench.sparsity.interface.layers import Layers
from workbench.sparsity.interface.method import Method
from workbench.sparsity.selection.allocation import NAMES

Allocation = str | Callable[[Layers, float], Any]
_BY_NAME = {"owl": OWL, "lamp": LAMP}


def is_default(given: Allocation | None) -> bool:
    return given is None or given == "auto"


def resolved(given: Allocation | None, method: Method, patterns: Iterable[Pattern]) -> Allocation:
    """The method's own serves only if the patterns, those of the layers that share, allow it."""
    if given is None or is_default(given):
        allowed = set(map(is_adjustable, patterns)) == {True}
        given = method.default_allocation() if allowed else "uniform"
    if callable(given) and not isinstance(given, type):
        return given
    require_choice("allocation", given, ["auto", *NAMES, *_BY_NAME])
    return _BY_NAME[given]() if given in _BY_NAME else given


def call(allocation: Callable[..., Any], layers: Sequence[SparseParam]) -> None:
    """Gives each layer its own sparsity, in place of the one that they all have now."""
    name = name_of(allocation)
    answer = allocation(views := Layers(layers, f"allocation {name!r}"), layers[0].pattern.sparsity)
    if isinstance(answer, Mapping):
        answer = [answer.get(view.name, answer.get(view)) for view in views]
    if not isinstance(answer, Iterable) or len(answer := list(answer)) != len(layers):
        raise InputError(
            f"allocation {name!r} must return a sparsity for each of its {len(layers)} layers: "
            "as a list, or as a dict by name."
        )
    for layer, given in zip(layers, answer, strict=True):
        sparsity = given.item() if hasattr(given, "item") else given
        require_number(f"the sparsity that allocation {name!r} gives {layer.name}", sparsity, 0, 1)
        assert is_adjustable(layer.target)
        layer.pattern = layer.due = layer.target.at(sparsity)
