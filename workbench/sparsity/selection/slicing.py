"""Gives each weight the slicing and the memory budget that `wb.sparsify` was asked for."""

from collections.abc import Mapping, Sequence
from typing import Any

from workbench._errors import about, require_choice, require_type
from workbench.nn.slicing.request import Budget, make_slicing
from workbench.sparsity.selection.candidates import Candidate, require_matches

Budgets = Budget | Mapping[str, Budget]
Serialization = Mapping[str, Any] | None
_OPTIONS = ("mode", "factor", "keep_precision")
_EVERY_LAYER = "*"


def assign(candidates: Sequence[Candidate], serialization: Serialization, budgets: Budgets) -> None:
    """Each is one setting for the whole model, or maps globs to settings. The last match wins."""
    description = "a mapping with `mode` and `factor`, or from globs to such mappings"
    require_type("serialization", serialization, Mapping | None, description)
    options: Mapping[str, Any] = serialization or {}
    if not all(isinstance(own, Mapping | None) for own in options.values()):
        options = {_EVERY_LAYER: options}
    sizes = budgets if isinstance(budgets, Mapping) else {_EVERY_LAYER: budgets}
    require_matches([*options, *sizes], candidates)
    for glob, own in options.items():
        with about("serialization" if glob == _EVERY_LAYER else f"serialization[{glob!r}]"):
            for key in own or ():
                require_choice("option", key, _OPTIONS)
            make_slicing(**own or {})
    for size in sizes.values():
        make_slicing(memory_budget=size)
    for candidate in candidates:
        own, size = (_last_match(candidate, given) for given in (options, sizes))
        candidate.slicing = make_slicing(**own or {}, memory_budget=size)


def _last_match(candidate: Candidate, settings: Mapping[str, Any]) -> Any:
    return next((settings[glob] for glob in reversed([*settings]) if candidate.matches(glob)), None)
