"""The objects that `wb.train` takes in place of a config's own, and how a run records them."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from workbench._build import build, build_part, not_a_group
from workbench._errors import name_of
from workbench.sparsity import methods, schedules
from workbench.training.config.describe import describe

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

    def recorded(self, config: dict[str, Any]) -> dict[str, Any]:
        """The config as a run stores it."""
        config, method = dict(config), self.method_for(config["method"])
        for group in ("model", "data"):
            if (thing := getattr(self, group)) is not None:
                config[group] = {IN_PYTHON: type(thing).__qualname__}
        if self.task is not None:
            own = getattr(self.task, "__dict__", {}).items()
            options = {k: v for k, v in own if k[0] != "_" and type(v) in (bool, int, float, str)}
            config["task"] = {IN_PYTHON: name_of(self.task), **options}
        if self.method is not None:
            config["method"] = describe(method)
        if not isinstance(node := config["schedule"], dict):
            raise not_a_group("schedule", node)
        if "_target_" not in node:  # `auto`, which is the method's own
            options = build_part("schedule", node)
            config["schedule"] = describe(
                schedules.make_schedule(options, method.default_schedule())
            )
        return config
