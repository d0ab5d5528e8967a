"""Values as people write them, which YAML takes for something else: `2:4`, `90%`, `name: 7`."""

import re
from decimal import Decimal
from typing import Any

from omegaconf import DictConfig, OmegaConf

_TEXT_KEYS = (
    *("name", "out", "resume", "init_from", "data.root"),
    *("wandb.project", "wandb.entity", "wandb.group", "wandb.tags"),
)
_PERCENTAGE = re.compile(r"(\d+\.?\d*|\.\d+)\s*%")


def plain(config: DictConfig) -> dict[str, Any]:
    """Resolves everything, and gives each value the type that was meant."""
    for key in _TEXT_KEYS:
        if type(number := OmegaConf.select(config, key)) is int:
            OmegaConf.update(config, key, str(number))
    if "pattern" in config:
        config.pattern = _unsexagesimal(config.pattern)
    values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    if isinstance(layers := values.get("layers"), dict):
        for glob, own in layers.items():
            if isinstance(own, dict) and "pattern" in own:
                own["pattern"] = _unsexagesimal(own["pattern"])
            layers[glob] = _unsexagesimal(own)
    return _with_fractions(values, "")


def _unsexagesimal(value: Any) -> Any:
    """YAML reads an unquoted 2:4 as the base-60 number 124."""
    if type(value) is not int or value < 60:
        return value
    digits: list[int] = []
    while value >= 60 and len(digits) < 2:
        value, digit = divmod(value, 60)
        digits.append(digit)
    return ":".join(map(str, [value, *reversed(digits)]))


def _with_fractions(value: Any, key: str) -> Any:
    """90% is 0.9, except among the options of a user's own class, where it may be meant as text."""
    if key in _TEXT_KEYS:
        return value
    if isinstance(value, dict):
        if not str(value.get("_target_", "workbench.")).startswith(("workbench.", "torch.")):
            return value
        return {own: _with_fractions(v, f"{key}.{own}".lstrip(".")) for own, v in value.items()}
    if isinstance(value, list):
        return [_with_fractions(item, key) for item in value]
    if isinstance(value, str) and (match := _PERCENTAGE.fullmatch(value)):
        return float(Decimal(match[1]) / 100)  # in floats, 99.9 / 100 is not 0.999
    return value
