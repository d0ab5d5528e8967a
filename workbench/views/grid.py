"""Charts as one live plotly widget. Its ground is clear and its ink grey, to suit either theme."""

from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np

from workbench.views.charts import GREY, Chart, Series
from workbench.views.plot import Plot

_CLEAR, _FAINT = "rgba(0,0,0,0)", "rgba(138,138,138,0.2)"
_AXIS = {
    "gridcolor": _FAINT,
    "linecolor": GREY,
    "showline": True,
    "zeroline": False,
    "automargin": True,
    "autotypenumbers": "strict",
}
_NO_AXES = {"xaxis": {"visible": False}, "yaxis": {"visible": False}}
_BETWEEN_ROWS, _BETWEEN_COLUMNS = 78, 0.26  # in pixels, and in widths of a column


class Grid:
    def __init__(
        self, columns: int, width: int, row_height: int = 190, one_legend: bool = False
    ) -> None:
        self._columns, self._row_height, self._one_legend = columns, row_height, one_legend
        self._style = {
            "width": width,
            "paper_bgcolor": _CLEAR,
            "plot_bgcolor": _CLEAR,
            "font": {"color": GREY, "size": 11},
            "margin": {"l": 55, "r": 10, "t": 28, "b": 40},
            "modebar": {"bgcolor": _CLEAR, "color": GREY, "activecolor": GREY},
            "barmode": "overlay",
            "bargap": 0.08,
        }
        self.widget = Plot([], {**self._style, "height": row_height, **_NO_AXES})

    def show(self, charts: Sequence[Chart]) -> None:
        traces = [trace for n, chart in enumerate(charts) for trace in self._traces(n, chart)]
        # The user's zoom holds for as long as the charts are of the same things.
        subjects = [(c.x_label, c.y_label, [s.name for s in c.series]) for c in charts]
        layout = {**self._style, **self._layout(charts), "uirevision": repr(subjects)}
        self.widget.draw(traces, layout)

    def _traces(self, number: int, chart: Chart) -> list[dict[str, Any]]:
        n, traces = _suffix(number), []
        for series in chart.series:
            *band, points = _points(series)
            name, colour = escape(series.name), series.colour
            shared = {"xaxis": f"x{n}", "yaxis": f"y{n}", "name": name, "legendgroup": name}
            shared |= {"type": "scatter", "legend": "legend" if self._one_legend else f"legend{n}"}
            for outline in band:
                hidden = {"hoverinfo": "skip", "showlegend": False, "mode": "none", "opacity": 0.2}
                traces.append(
                    {**shared, **outline, **hidden, "fill": "toself", "fillcolor": colour}
                )
            listed = chart.legend and (self._one_legend or len(chart.series) > 1)
            traces.append({**shared, **points, **_look(series), "showlegend": listed})
        return traces

    def _layout(self, charts: Sequence[Chart]) -> dict[str, Any]:
        rows = -(-len(charts) // self._columns)
        height = rows * self._row_height + (40 if self._one_legend else 0)
        gap = _BETWEEN_ROWS / height
        tall, wide = (1 + gap) / rows, 1 / (self._columns - _BETWEEN_COLUMNS)
        layout: dict[str, Any] = {
            "height": height + 20,
            "annotations": [],
            "shapes": [],
            "showlegend": True,
        }
        for number, chart in enumerate(charts):
            (row, column), n = divmod(number, self._columns), _suffix(number)
            left, top = column * wide, 1 - row * tall
            right, bottom = min(1, left + wide * (1 - _BETWEEN_COLUMNS)), max(0, top - tall + gap)
            kind = {"type": "category" if chart.categorical else "linear"}
            if chart.series and chart.series[0].kind == "points":  # or noise would fill the axis
                kind["rangemode"] = "tozero"
            layout[f"xaxis{n}"] = _axis(chart.x_label, left, right, f"y{n}") | kind
            layout[f"yaxis{n}"] = _axis(chart.y_label, bottom, top, f"x{n}") | (
                {"range": [-0.02, 1.02]} if chart.shares else {}
            )
            if not (self._one_legend and number):
                place = {"x": left, "y": top, "yanchor": "bottom", "orientation": "h"}
                layout[f"legend{n}"] = {**place, "bgcolor": _CLEAR, "font": {"size": 10}}
            inside = {"xref": f"x{n} domain", "yref": f"y{n} domain"}
            if not chart.series:
                middle = {"x": (left + right) / 2, "y": (top + bottom) / 2, "xanchor": "center"}
                note = {"text": escape(chart.note), "showarrow": False, **middle}
                layout["annotations"].append({**note, "xref": "paper", "yref": "paper"})
            elif (chart.cursor, chart.level) != (None, None):
                along = {"xref": f"x{n}"} if chart.cursor is not None else {"yref": f"y{n}"}
                line = {"type": "line", "line": {"color": GREY, "dash": "dot", "width": 1.5}}
                layout["shapes"].append({**line, **inside, **along, **_rule(chart)})
        return layout


def _suffix(number: int) -> str:
    return str(number + 1) if number else ""


def _axis(label: str, start: float, end: float, anchor: str) -> dict[str, Any]:
    title = {"text": escape(label), "standoff": 4, "font": {"size": 11}}
    return {**_AXIS, "title": title, "domain": [start, end], "anchor": anchor}


def _rule(chart: Chart) -> dict[str, Any]:
    (at,) = _finite(np.array([chart.level if chart.cursor is None else chart.cursor], float))
    if chart.cursor is not None:
        return {"x0": at, "x1": at, "y0": 0, "y1": 1}
    return {"x0": 0, "x1": 1, "y0": at, "y1": at}


def _points(series: Series) -> list[dict[str, Any]]:
    """For each of the series' traces: its band, if it has one, and itself."""
    named = len(series.x) and isinstance(series.x[0], str)
    x: list[Any] = [*map(_text, series.x)] if named else _finite(np.asarray(series.x, float))
    y = np.asarray(series.y, float)
    points: dict[str, Any] = {"x": x, "y": _finite(y)}
    if series.labels is not None:
        points |= {"text": [*map(_text, series.labels)], "textposition": "outside"}
        points["cliponaxis"] = False
    if series.spread is None:
        return [points]
    if series.kind == "line":
        edges = np.concatenate([y + series.spread, (y - series.spread)[::-1]])
        return [{"x": x + x[::-1], "y": _finite(edges)}, points]
    return [{**points, "error_y": {"array": _finite(np.asarray(series.spread)), "thickness": 1}}]


def _text(name: str) -> str:
    return escape(name).replace("\n", "<br>")


def _finite(values: np.ndarray) -> list[float | None]:
    """JSON has no NaN."""
    return np.where(np.isfinite(values), values.astype(object), None).tolist()  # type: ignore[call-overload]


def _look(series: Series) -> dict[str, Any]:
    colour = {"color": series.colour}
    if series.kind == "bars":
        return {"type": "bar", "marker": {**colour, "line": {"width": 0}}, "opacity": 0.8}
    if series.kind == "points" or len(series.x) == 1:
        symbol = ("circle", "square", "diamond")[series.variant]
        return {"mode": "markers", "marker": {**colour, "size": 9, "symbol": symbol}}
    return {"mode": "lines", "line": {**colour, "dash": ("solid", "dash", "dot")[series.variant]}}
