"""Finds a model's weights, and decides which are pruned, to which pattern, and why not the rest."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from workbench._errors import InputError, require_choice, require_type, unknown
from workbench.nn import SemiSparseLinear
from workbench.patterns import Pattern, parse_pattern
from workbench.sparsity.registry import Layout, layouts

Globs = str | Iterable[str] | None
LayerSettings = Mapping[str, str | Pattern | Mapping[str, Any] | None]


@dataclass(frozen=True)
class Use:
    """One place where a module holds a weight."""

    module_name: str
    module: nn.Module
    parent: nn.Module | None
    attribute: str

    @property
    def name(self) -> str:
        return f"{self.module_name}.{self.attribute}".lstrip(".")

    def is_called(self, text: str) -> bool:
        return text in (self.name, self.module_name)

    def matches(self, glob: str) -> bool:
        """A glob that matches a module takes everything inside it."""
        parts = self.name.split(".")
        prefixes = (".".join(parts[:count]) for count in range(1, len(parts) + 1))
        return self.is_called(glob) or any(fnmatchcase(prefix, glob) for prefix in prefixes)


@dataclass
class Candidate:
    """A parameter of two or more dimensions. A shared one has several uses and one name."""

    parameter: nn.Parameter
    pattern: Pattern
    uses: list[Use] = field(default_factory=list)
    layout: Layout | None = None
    skipped: str | None = None
    unfit: bool = False  # skipped although it was selected, and of a kind that can be pruned

    @property
    def name(self) -> str:
        return self.uses[0].name

    def matches(self, glob: str) -> bool:
        return any(use.matches(glob) for use in self.uses)


def select(
    model: nn.Module, pattern: Pattern, layers: Globs | LayerSettings, exclude: Globs
) -> list[Candidate]:
    """Every weight of the model, in order. Changes nothing."""
    candidates = _find(model, pattern)
    wanted, unwanted = _globs("layers", layers), _globs("exclude", exclude)
    if layers is not None and not wanted:
        raise InputError("layers is empty, so it selects nothing. Leave it unset to take them all.")
    for glob in (*wanted, *unwanted):
        if not any(candidate.matches(glob) for candidate in candidates):
            names = (use.module_name or use.name for c in candidates for use in c.uses)
            raise unknown("layer", glob, dict.fromkeys(names))
    settings = layers.items() if isinstance(layers, Mapping) else ()
    patterns = {glob: _own_pattern(glob, own, pattern) for glob, own in settings}
    for candidate in candidates:
        matching = [glob for glob in wanted if candidate.matches(glob)]
        if any(candidate.matches(glob) for glob in unwanted):
            candidate.skipped = "excluded"
        elif wanted and not matching:
            candidate.skipped = "not selected"
        else:
            candidate.pattern = patterns[matching[-1]] if patterns else pattern
            _examine(candidate, matching)
    return candidates


def _find(model: nn.Module, pattern: Pattern) -> list[Candidate]:
    modules = dict(model.named_modules(remove_duplicate=False))
    found: dict[int, Candidate] = {}
    for name, module in modules.items():
        parent = modules[name.rpartition(".")[0]] if name else None
        for attribute, parameter in module.named_parameters(recurse=False):
            if nn.parameter.is_lazy(parameter) or parameter.is_meta:
                raise InputError(
                    f"layer {name!r} has no values yet. Initialise the model, then sparsify it."
                )
            if parameter.ndim >= 2:
                candidate = found.setdefault(id(parameter), Candidate(parameter, pattern))
                candidate.uses.append(Use(name, module, parent, attribute))
    return list(found.values())


def _globs(argument: str, given: Globs | LayerSettings) -> list[str]:
    if given is None:
        return []
    globs = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for glob in globs:
        require_type(f"each entry of {argument}", glob, str, "a name or a glob, as a string")
    return globs


def _own_pattern(glob: str, settings: Any, default: Pattern) -> Pattern:
    if not isinstance(settings, Mapping):
        return default if settings is None else parse_pattern(settings)
    for key in settings:
        require_choice(f"setting for layers[{glob!r}]", key, ["pattern", "sparsity"])
    return parse_pattern(settings.get("pattern", default), settings.get("sparsity"))


def _examine(candidate: Candidate, globs: list[str]) -> None:
    """Gives a selected weight its layout, or the reason that it is skipped."""
    known = {use.name: layouts(use.module).get(use.attribute) for use in candidate.uses}
    layout = next(filter(None, known.values()), None)
    strangers = [name for name, own in known.items() if own is None]
    named = any(use.is_called(glob) for use in candidate.uses for glob in globs)
    if layout is None:
        use = candidate.uses[0]
        candidate.skipped = f"no rule to prune {type(use.module).__name__}.{use.attribute}"
    elif any(isinstance(use.module, SemiSparseLinear) for use in candidate.uses):
        candidate.skipped = "a SemiSparseLinear prunes itself at run time"
    elif strangers and not named:
        candidate.skipped = f"tied: {' = '.join(known)}; name it in `layers` to prune them all"
    elif not candidate.parameter.is_floating_point():
        candidate.skipped = f"it holds {candidate.parameter.dtype}"
    else:
        shape = layout(torch.empty(candidate.parameter.shape, device="meta")).shape
        reason = candidate.pattern.objection(*shape[-2:]) if shape.numel() else "it is empty"
        candidate.layout, candidate.skipped, candidate.unfit = layout, reason, bool(reason)
