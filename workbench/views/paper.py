"""Charts and pictures as matplotlib figures."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from workbench.views.charts import GREY, Chart, Series
from workbench.views.pictures import Picture

_INCHES = 3.4, 2.7
_UPRIGHT = 24  # characters of category names that fit side by side


def figure(charts: Sequence[Chart], columns: int, pictures: Sequence[Picture] = ()) -> Figure:
    count = len(pictures) + len(charts)
    columns = min(columns, count)
    rows = -(-count // columns)
    result = Figure((_INCHES[0] * columns, _INCHES[1] * rows), layout="constrained")
    parts: list[Picture | Chart] = [*pictures, *charts]
    for place, part in enumerate(parts, 1):
        axes = result.add_subplot(rows, columns, place)
        axes.tick_params(labelsize=8)
        _draw_picture(axes, part) if isinstance(part, Picture) else _draw_chart(axes, part)
    return result


def as_text(name: object) -> str:
    """A dollar sign would begin mathematics."""
    return str(name).replace("$", r"\$")


def _draw_chart(axes: Any, chart: Chart) -> None:
    handles = [_draw_series(axes, series, chart.categorical) for series in chart.series]
    axes.set(xlabel=as_text(chart.x_label), ylabel=as_text(chart.y_label))
    axes.spines[["top", "right"]].set_visible(False)
    if chart.series and chart.series[0].kind == "points":
        axes.set_xlim(0, 1.05 * axes.get_xlim()[1])
    if chart.shares:
        axes.set_ylim(-0.02, 1.02)
    if chart.cursor is not None:
        axes.axvline(chart.cursor, color=GREY, linestyle=":")
    if chart.level is not None:
        axes.axhline(chart.level, color=GREY, linestyle=":")
    if not handles:
        axes.text(0.5, 0.5, as_text(chart.note), ha="center", color=GREY, transform=axes.transAxes)
    elif chart.legend and len(handles) > 1:
        axes.legend(handles, [as_text(s.name) for s in chart.series], fontsize=7, frameon=False)
    if chart.categorical and sum(map(len, chart.series[0].x)) > _UPRIGHT:
        axes.tick_params("x", labelrotation=90)


def _draw_series(axes: Any, series: Series, categorical: bool) -> Any:
    x, y = [as_text(name) for name in series.x] if categorical else series.x, np.asarray(series.y)
    if series.kind == "bars":
        width = 0.8 if categorical or len(x) < 2 else float(np.diff(x).min())
        bars = axes.bar(x, y, width, color=series.colour, alpha=0.75)
        if series.labels is not None:
            axes.bar_label(bars, [*map(as_text, series.labels)], fontsize=7)
        return bars
    if series.kind == "points":
        return axes.errorbar(x, y, series.spread, fmt="osD"[series.variant], color=series.colour)
    if series.spread is not None:
        low, high = y - series.spread, y + series.spread
        axes.fill_between(x, low, high, color=series.colour, alpha=0.2, linewidth=0)
    dash, marker = ("-", "--", ":")[series.variant], "o" if len(x) == 1 else None
    return axes.plot(x, y, linestyle=dash, marker=marker, color=series.colour)[0]


def _draw_picture(axes: Any, picture: Picture) -> None:
    rows, columns = picture.window
    extent = columns.start, columns.stop, rows.stop, rows.start
    axes.imshow(picture.palette[picture.pixels], extent=extent, aspect="auto")
    axes.set(xlabel="input", ylabel="output")
    axes.set_title(as_text(picture.title), fontsize=9)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(4, integer=True))
    if picture.keys:
        patches = [Patch(color=colour, label=name) for name, colour in picture.keys.items()]
        axes.legend(
            handles=patches,
            fontsize=7,
            loc="upper left",
            bbox_to_anchor=(1, 1),
            frameon=False,
            handlelength=0.8,
        )
    if ramp := picture.ramp:
        scale = ScalarMappable(Normalize(ramp.low, ramp.high), ListedColormap(ramp.colours / 255))
        axes.figure.colorbar(scale, ax=axes, shrink=0.7, anchor=(0, 0)).set_label(
            ramp.label, size=8
        )
