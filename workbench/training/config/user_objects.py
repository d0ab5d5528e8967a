"""The objects that `wb.train` takes in place of a config's own, and how a run records them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from workbench._build import build, build_part, not_a_group
from workbench._errors import name_of
from workbench.patterns import parse_pattern
from workbench.patterns._protocol import is_adjustable
from workbench.sparsity import methods, schedules
from workbench.training.config.describe import describe
from workbench.training.config.settings import Settings

IN_PYTHON = "given_in_python"


@dataclass(frozen=True)
class UserObjects:
    model: nn.Module | None = None
    method: methods.Spelling | None = None
    data: Any = None
    task: Any = None
    callbacks: Any = None

    def names(self) -> list[str]:
        return [name for name, value in vars(self).items() if value is not None]

    def method_for(self, node: Any) -> methods.Method:
        own = build("method", node, may_be_function=True) if self.method is None else self.method
        return methods.make_method(own)

    def recorded(self, settings: Settings) -> Settings:
        """The config as a run stores it."""
        method, nodes = self.method_for(settings.method), dict[str, Any]()
        for group in ("model", "data"):
            if (thing := getattr(self, group)) is not None:
                nodes[group] = {IN_PYTHON: type(thing).__qualname__}
        if self.task is not None:
            own = getattr(self.task, "__dict__", {}).items()
            options = {k: v for k, v in own if k[0] != "_" and type(v) in (bool, int, float, str)}
            nodes["task"] = {IN_PYTHON: name_of(self.task), **options}
        if self.method is not None:
            nodes["method"] = describe(method)
        if not isinstance(settings.schedule, dict):
            raise not_a_group("schedule", settings.schedule)
        if "_target_" not in settings.schedule:  # `auto`, which is the method's own
            own = build_part("schedule", settings.schedule)
            nodes["schedule"] = describe(schedules.make_schedule(own, method.default_schedule()))
        if settings.allocation == "auto":
            nodes["allocation"] = _own_allocation(settings, method)
        return replace(settings, **nodes)


def _own_allocation(settings: Settings, method: methods.Method) -> str:
    """It stays `auto` only where the answer depends on which layers the model has."""
    if settings.storage == "sparse" or (own := method.default_allocation()) == "uniform":
        return "uniform"
    if isinstance(settings.layers, Mapping):
        return "auto"
    pattern = parse_pattern(build_part("pattern", settings.pattern), settings.sparsity)
    return own if is_adjustable(pattern) else "uniform"


NONE_GIVEN = UserObjects()
