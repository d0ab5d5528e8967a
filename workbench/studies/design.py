"""Reads and checks a `study.yaml`. docs/studies.md describes the format."""

import dataclasses
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench._errors import InputError, about, require_choice, require_int, require_type
from workbench._files import other_format
from workbench.training.config.yaml_files import choices, read_file

FORMAT = 1
AXES_OF_CURVES = ("step", "seconds")
_KEYS = ("format", "common", "arms", "seeds", "tune", "compare", "figure", "tiny")
_SCALES = ("linear", "log", "logit")


@dataclass(frozen=True)
class Tuning:
    over: list[str]
    metric: str
    sign: int  # 1 if more is better
    seeds: int | None = None  # how many of the study's choose; by default, all
    widen: int = 0  # how often a case's grid may grow at an edge


@dataclass(frozen=True)
class Comparison:
    metrics: list[str]
    against: list[str]
    over_time: list[str]  # compared by their means over each run


@dataclass(frozen=True)
class Panel:
    x: str
    y: str
    title: str = ""
    arms: list[str] | None = None
    where: dict[str, Any] = field(default_factory=dict)
    level: str | None = None
    x_scale: str = "linear"
    y_scale: str = "linear"
    y_range: list[float] | None = None


@dataclass(frozen=True)
class Design:
    folder: Path
    common: list[str]
    arms: dict[str, list[str]]
    seeds: list[int]
    tuning: Tuning | None
    panels: list[Panel]
    tiny: list[str]
    comparison: Comparison | None


def read_design(path: Path) -> Design:
    """path: a study's folder, or its file."""
    if path.is_dir():
        found = [file for file in choices([path], "") if file.stem.lower() == "study"]
        if len(found) != 1:
            raise InputError(f"{path} must hold one study.yaml, and has {len(found)}.")
        path = found[0]
    node = read_file(path)
    with about(str(path)):
        _require_keys(node, _KEYS)
        if str(node.get("format", FORMAT)) != str(FORMAT):
            raise other_format("it", node["format"], FORMAT)
        arms = _arms(node.get("arms"))
        panels = node.get("figure") or []
        require_type("figure", panels, list, "a list of panels")
        return Design(
            path.parent,
            _words("common", node.get("common")),
            arms,
            checked_seeds(node.get("seeds", [0, 1, 2])),
            None if node.get("tune") is None else _tuning(node["tune"]),
            [_panel(number, own, arms) for number, own in enumerate(panels, 1)],
            _words("tiny", node.get("tiny")),
            None if node.get("compare") is None else _comparison(node["compare"], arms),
        )


def checked_seeds(seeds: Any) -> list[int]:
    require_type("seeds", seeds, list, "a list such as [0, 1, 2]")
    for seed in seeds:
        require_int("each seed", seed, least=0)
    if not seeds or len(set(seeds)) < len(seeds):
        raise InputError(f"seeds must be one or more different numbers, not {seeds}.")
    return seeds


def _require_keys(node: Any, keys: tuple[str, ...]) -> None:
    require_type("it", node, Mapping, f"a mapping with keys among {', '.join(keys)}")
    for key in node:
        require_choice("key", key, keys)


def _words(name: str, line: Any) -> list[str]:
    """Overrides, as they would be typed in a shell."""
    require_type(name, line, str | None, "a line of overrides, such as method=rigl sparsity=0.9")
    try:
        words = shlex.split((line or "").replace("\N{NO-BREAK SPACE}", " "))
    except ValueError as error:
        raise InputError(f"{name}: {str(error).lower()}.") from None
    for word in words:
        if "=" not in word and not word.startswith("~"):
            raise InputError(f"{name}: {word!r} is no override. Write key=value, with no spaces.")
    return words


def _arms(node: Any) -> dict[str, list[str]]:
    require_type("arms", node or None, Mapping, "a mapping from names to lines of overrides")
    return {str(name): _words(f"arm {name}", line) for name, line in node.items()}


def _tuning(node: Any) -> Tuning:
    with about("tune"):
        _require_keys(node, ("over", "maximise", "minimise", "seeds", "widen"))
        if len(goals := [key for key in node if key.endswith("ise")]) != 1 or not node.get("over"):
            raise InputError("give `over`, and either `maximise` or `minimise`.")
        if not str(metric := node[goals[0]]).startswith("eval/"):
            raise InputError(f"only a validation metric, eval/..., may choose, and not {metric!r}.")
        if (seeds := node.get("seeds")) is not None:
            require_int("seeds", seeds)
        require_int("widen", widen := node.get("widen", 0), least=0)
        sign = 1 if goals == ["maximise"] else -1
        return Tuning(_words("over", node["over"]), metric, sign, seeds, widen)


def _comparison(node: Any, arms: Mapping[str, Any]) -> Comparison:
    with about("compare"):
        _require_keys(node, ("metric", "against", "over_time"))
        metrics, over_time = _listed(node.get("metric")), _listed(node.get("over_time") or [])
        for key, names in (("metric", metrics or [None]), ("over_time", over_time)):
            for name in names:
                require_type(key, name, str, "the name of a metric, or a list of them")
        against = list(map(str, _listed(node.get("against"))))
        for arm in against:
            require_choice("arm", arm, arms)
        return Comparison(metrics, against, over_time)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _panel(number: int, node: Any, arms: Mapping[str, Any]) -> Panel:
    with about(f"panel {number}"):
        _require_keys(node, tuple(own.name for own in dataclasses.fields(Panel)))
        for axis in "xy":
            require_type(axis, node.get(axis), str, "the name of a metric or of a swept key")
        panel = Panel(**node)
        require_type("arms", panel.arms, list | None, "a list of arms")
        for arm in (*(panel.arms or ()), *filter(None, [panel.level])):
            require_choice("arm", arm, arms)
        require_type("where", panel.where, Mapping, "a mapping from swept keys to values")
        for scale in (panel.x_scale, panel.y_scale):
            require_choice("scale", scale, _SCALES)
        ends = [0, 1] if panel.y_range is None else panel.y_range
        if not (
            isinstance(ends, list) and [isinstance(e, int | float) for e in ends] == [True] * 2
        ):
            raise InputError(f"y_range must be two numbers, not {ends!r}.")
        return panel
