"""Draws a study's panels. Every mark is a mean over seeds, with the sample standard deviation."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from workbench._errors import about, require_choice
from workbench._files import open_atomically
from workbench.studies.cases import Case
from workbench.studies.design import AXES_OF_CURVES, Panel
from workbench.studies.results import Record, rows_of
from workbench.views.charts import COLOURS, GREY
from workbench.views.filters import same_value
from workbench.views.paper import as_text

_COLOURS = (*COLOURS, "#000000", "#7B3294", "#8C510A", "#B2182B", "#003C30", "#9ACD32")
_MARKERS, _DASHES = "osD^v<>", ("-", "--", ":", "-.")
_INCHES, _MOST_COLUMNS = (4.6, 3.5), 3
_LOGIT_TICKS = (0.01, 0.1, 0.5, 0.8, 0.9, 0.95, 0.98, 0.99, 0.999, 0.9999)


def draw(
    panels: Sequence[Panel],
    cases: Sequence[Case],
    results: Sequence[Record],
    curves: Sequence[Record],
    path: Path,
) -> None:
    columns = 2 if len(panels) == 4 else min(len(panels), _MOST_COLUMNS)
    rows = -(-len(panels) // columns)
    figure = Figure((_INCHES[0] * columns + 1.6, _INCHES[1] * rows), layout="constrained")
    legend: dict[str, Any] = {}
    for place, panel in enumerate(panels, 1):
        with about(f"panel {place}"):
            for key in panel.where:  # which an override may have left unswept
                require_choice("key", key, dict.fromkeys(name for row in results for name in row))
            axes = figure.add_subplot(rows, columns, place)
            _draw_panel(axes, panel, cases, curves if panel.x in AXES_OF_CURVES else results)
        handles, labels = axes.get_legend_handles_labels()
        legend |= dict(zip(labels, handles, strict=True))
    if legend:
        figure.legend(legend.values(), legend, loc="outside right upper", frameon=False, fontsize=8)
    with open_atomically(path) as file:
        figure.savefig(file, format="png", dpi=110)


def _draw_panel(axes: Any, panel: Panel, cases: Sequence[Case], table: Sequence[Record]) -> None:
    columns = dict.fromkeys(key for row in table for key in row)
    for name in (panel.x, panel.y):
        require_choice("column", name, columns)
    table = [row for row in table if panel.y in row]
    for style, arm in enumerate(dict.fromkeys(case.arm for case in cases)):
        wanted = (case for case in cases if case.arm == arm and _is_wanted(case, panel))
        groups = [(case, own) for case in wanted if (own := rows_of(case, table))]
        colour = _COLOURS[style % len(_COLOURS)]
        if arm == panel.level:
            for dash, (case, own) in enumerate(groups):
                name = arm if len(groups) == 1 else _label(case, panel)
                last = {row["seed"]: row[panel.y] for row in own}  # a curve has many rows a seed
                _draw_level(axes, name, last.values(), _DASHES[(dash + 2) % len(_DASHES)])
        elif arm not in (panel.arms or [arm]):
            continue
        elif panel.x in AXES_OF_CURVES:
            for dash, (case, own) in enumerate(groups):
                name = _label(case, panel)
                _draw_curve(axes, panel, name, own, colour, _DASHES[dash % len(_DASHES)])
        elif groups := [(case, own) for case, own in groups if panel.x in own[0]]:
            _draw_points(axes, panel, groups, colour, _MARKERS[style % len(_MARKERS)])
    _dress(axes, panel)


def _is_wanted(case: Case, panel: Panel) -> bool:
    """An arm that does not sweep a key passes any test of it."""
    return all(same_value(case.settings.get(key, v), v) for key, v in panel.where.items())


def _label(case: Case, panel: Panel) -> str:
    """Without what the whole panel has in common."""
    own = {key: value for key, value in case.settings.items() if key not in panel.where}
    return str(replace(case, settings=own))


def _moments(values: Iterable[Any]) -> tuple[float, float]:
    numbers = np.array([float(value) for value in values])
    return statistics.fmean(numbers), float(numbers.std(ddof=1)) if len(numbers) > 1 else 0.0


def _draw_level(axes: Any, name: str, values: Iterable[float], dash: str) -> None:
    mean, spread = _moments(values)
    axes.axhline(mean, color=GREY, linestyle=dash, label=as_text(name))
    axes.axhspan(mean - spread, mean + spread, color=GREY, alpha=0.15, linewidth=0)


def _draw_curve(
    axes: Any, panel: Panel, name: str, rows: list[Record], colour: str, dash: str
) -> None:
    steps = [[row for row in rows if row["step"] == s] for s in sorted({r["step"] for r in rows})]
    x = [_moments(row[panel.x] for row in own)[0] for own in steps]
    y, spread = np.array([_moments(row[panel.y] for row in own) for own in steps]).T
    marker = "o" if len(x) == 1 else None
    axes.plot(x, y, color=colour, linestyle=dash, marker=marker, label=as_text(name), linewidth=1.3)
    axes.fill_between(x, y - spread, y + spread, color=colour, alpha=0.15, linewidth=0)


def _draw_points(
    axes: Any, panel: Panel, groups: list[tuple[Case, list[Record]]], colour: str, marker: str
) -> None:
    look = {"color": colour, "marker": marker, "markersize": 4, "capsize": 2, "linewidth": 1.2}
    ys = [_moments(row[panel.y] for row in own) for _, own in groups]
    try:
        xs = [_moments(row[panel.x] for row in own) for _, own in groups]
    except ValueError:  # names, such as those of the arms
        names = [
            as_text(_label(case, panel) if panel.x == "arm" else own[0][panel.x])
            for case, own in groups
        ]
        label = None if panel.x == "arm" else as_text(groups[0][0].arm)
        axes.errorbar(names, *np.array(ys).T, linestyle="", label=label, **look)
        axes.tick_params("x", labelrotation=90 if len(axes.get_xticks()) > 4 else 0)
        return
    points = np.array(sorted((*x, *y) for x, y in zip(xs, ys, strict=True)))
    x, x_spread, y, y_spread = points.T
    across = x_spread if x_spread.max() > 1e-9 else None
    axes.errorbar(x, y, y_spread, across, label=as_text(groups[0][0].arm), **look)


def _dress(axes: Any, panel: Panel) -> None:
    x_label = {"arm": "", "seconds": "seconds of training"}.get(panel.x, panel.x)
    axes.set(xlabel=as_text(x_label), ylabel=as_text(panel.y))
    axes.set_title(as_text(panel.title), fontsize=10)
    for name, scale in (("x", panel.x_scale), ("y", panel.y_scale)):
        axis = getattr(axes, f"{name}axis")
        if scale != "linear":
            axes.set(**{f"{name}scale": scale})
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axis.set_minor_formatter(NullFormatter())
        if scale == "log":
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        if scale == "logit":
            low, high = axis.get_view_interval()
            axis.set_ticks([tick for tick in _LOGIT_TICKS if low <= tick <= high])
            axis.set_ticks([], minor=True)
    if panel.y_range:
        axes.set_ylim(*panel.y_range)
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.2)
    axes.spines[["top", "right"]].set_visible(False)
