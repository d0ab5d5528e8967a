"""Values as people write them, which YAML takes for something else: `2:4`, `90%`, `name: 7`."""

import re
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

import yaml
from omegaconf import Container, DictConfig, OmegaConf

from workbench._internals.hydra import in_quotes

_TEXT_KEYS = (
    *("name", "out", "resume", "init_from", "data.root", "task.teacher"),
    *("wandb.project", "wandb.entity", "wandb.group", "wandb.tags"),
)
_AS_TYPED = (*_TEXT_KEYS, "layers", "exclude", "shrink.exclude")  # a module may be called 1.10
_PERCENTAGE = re.compile(r"(\d+\.?\d*|\.\d+)\s*%")
# What Hydra takes for a number or a truth value.
_NOT_TEXT = re.compile(r"[+-]?([\d_.]+(e[+-]?\d+)?|inf|nan|true|false)", re.IGNORECASE)


def quoted(text: str | Path) -> str:
    """As the value of an override."""
    return in_quotes(literal(str(text)))


def literal(value: Any) -> Any:
    """So that OmegaConf resolves nothing in it."""
    if isinstance(value, dict):
        return {key: literal(own) for key, own in value.items()}
    if isinstance(value, list):
        return list(map(literal, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def as_typed(word: str) -> str:
    """An override in which text that looks like a number, such as `name=1.10`, stays text."""
    key, equals, value = word.partition("=")
    if key.lstrip("+") not in _AS_TYPED or re.search(r"""['"({\\]""", value):
        return word
    return key + equals + re.sub(r"[^][,]+", _quote_if_not_text, value)


def _quote_if_not_text(item: re.Match[str]) -> str:
    return f"'{item[0].strip()}'" if _NOT_TEXT.fullmatch(item[0].strip()) else item[0]


def keep_as_typed(config: Container, node: yaml.Node | None, key: str = "", root: str = "") -> None:
    """The same for a file. `node` is its YAML, and `root` the key at which it will be put."""
    if isinstance(node, yaml.MappingNode):
        for name, own in node.value:
            inner = f"{key}.{name.value}".lstrip(".")
            if any(f"{text}.".startswith(f"{root}{inner}.") for text in _AS_TYPED):
                keep_as_typed(config, own, inner, root)
    elif root + key in _AS_TYPED:
        listed = enumerate(node.value) if isinstance(node, yaml.SequenceNode) else ()
        for place, own in [(key, node), *((f"{key}.{index}", own) for index, own in listed)]:
            if isinstance(own, yaml.ScalarNode) and not own.tag.endswith(":null"):
                OmegaConf.update(config, place, own.value)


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


def is_users_own(node: Mapping[str, Any]) -> bool:
    """Whether it holds the options of a class that is neither ours nor torch's."""
    return not str(node.get("_target_", "workbench.")).startswith(("workbench.", "torch."))


def _with_fractions(value: Any, key: str) -> Any:
    """90% is 0.9, except among the options of a user's own class, where it may be meant as text."""
    if key in _TEXT_KEYS:
        return value
    if isinstance(value, dict):
        if is_users_own(value):
            return value
        return {own: _with_fractions(v, f"{key}.{own}".lstrip(".")) for own, v in value.items()}
    if isinstance(value, list):
        return [_with_fractions(item, key) for item in value]
    if isinstance(value, str) and (match := _PERCENTAGE.fullmatch(value)):
        return float(Decimal(match[1]) / 100)  # in floats, 99.9 / 100 is not 0.999
    return value
