"""A stored config, as keys to filter and group by."""

from collections.abc import Mapping
from typing import Any

from workbench.sparsity import methods, schedules

_GROUPS = ("model", "data", "method", "schedule", "optimizer")
_SPELT: dict[str, Mapping[str, Any]] = {"method": methods.BY_NAME, "schedule": schedules.BY_NAME}


def flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """With dotted keys. A node's `_target_` becomes its short name, under the node's own key."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if key in ("_target_", "given_in_python"):
            group, name = prefix.rstrip("."), str(value).rpartition(".")[2]
            spelt = {cls.__name__: own for own, cls in _SPELT.get(group, {}).items()}
            flat[group] = spelt.get(name, name)
        elif isinstance(value, Mapping):
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def names_in(config: Mapping[str, Any]) -> dict[str, str]:
    """`method_name` and the like."""
    flat = flattened(config)
    return {f"{group}_name": flat[group] for group in _GROUPS if group in flat}
