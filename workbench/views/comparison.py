"""`wb.compare`: runs side by side, with those that differ only in their seed taken together."""

import functools
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import numpy as np
import pandas

from workbench._errors import InputError
from workbench._table import html_table
from workbench.tracking import history
from workbench.tracking.configs import flattened
from workbench.tracking.directory import DEFAULT_PARENT
from workbench.tracking.run import Run, load_run
from workbench.tracking.table import find_runs
from workbench.views.charts import Chart, Series
from workbench.views.filters import matching
from workbench.views.grid import Grid
from workbench.views.view import View, control, offer, row

# The keys that say only what a run is called, where it is kept and how it is watched.
_NO_EFFECT = re.compile(
    r"seed|name|out|resume|wandb\..*"
    r"|trainer\.(\w+_every|\w+_kept|snapshot_megabytes|eval_before|compare_dense|progress)"
)
_NAMES_FIRST = ("method", "pattern", "sparsity", "schedule", "model", "data", "allocation")
_ACCURACY, _SPEED, _SPARSITY = "eval/accuracy", "speed/samples_per_s", "mask/sparsity"


def compare(runs: Any = DEFAULT_PARENT) -> "Comparison":
    """Shows runs side by side in a notebook. Those that differ only in their seed are averaged.

    Args:
        runs: A folder of runs, a table from `wb.runs`, or a list of runs or their paths.

    Returns:
        A widget. Its `table` is a DataFrame with a row for each group of runs.

    Example:
        >>> runs = [wb.train("+exp=smoke", "model.width=16", f"seed={seed}") for seed in (0, 1)]
        >>> wb.compare(runs).table["runs"].tolist()
        [2]
    """
    if isinstance(runs, str | os.PathLike):
        return Comparison(dict(find_runs(runs)))
    if not isinstance(runs, Iterable):
        raise InputError(
            f"expected a folder, a table from wb.runs or a list of runs, not {runs!r}."
        )
    paths = [
        os.fspath(path) for path in (runs["path"] if isinstance(runs, pandas.DataFrame) else runs)
    ]
    names = [Path(path).name for path in paths]
    return Comparison(
        dict(zip(names if len(set(names)) == len(names) else paths, paths, strict=True))
    )


@dataclass(eq=False)
class _Entry:
    name: str
    run: Run
    summary: dict[str, Any]
    config: dict[str, Any]

    @functools.cached_property
    def rows(self) -> pandas.DataFrame:
        rows = history.sample_rows(self.run.path / "metrics.jsonl")
        return pandas.DataFrame(rows, columns=None if rows else ["step"]).groupby("step").last()

    def figure(self, key: str) -> float:
        """The last value; but a speed, which is noisy, is the median over the run."""
        if key == _SPEED and key in self.rows:
            return float(self.rows[key].median())
        return self.summary["metrics"].get(key, np.nan)

    @property
    def facts(self) -> dict[str, Any]:
        return {**self.config, "run": self.name, "status": self.summary["status"]}

    def __str__(self) -> str:
        return f"{self.name} ({self.summary['status']} at step {self.summary['step']})"


class Comparison(View):
    """Its controls are `filter`, `metric`, and `first` and `second`, whose masks are compared.
    `table` is a DataFrame of the groups shown, with the config keys in which they differ. It counts
    only finished runs, and each seed once."""

    _figure_columns = 2

    def __init__(self, paths: dict[str, Any]) -> None:
        super().__init__()
        self._entries: dict[str, _Entry] = {}
        self._damaged: list[str] = []
        for name, path in paths.items():
            try:
                run = load_run(path)
                entry = _Entry(name, run, run.summary, flattened(run.config))
                _ = entry.rows
                self._entries[name] = entry
            except InputError as error:
                self._damaged.append(str(error))
        example = "method=rigl,set sparsity=0.9, or any word"
        self.filter = control(
            widgets.Text, "Filter", 420, placeholder=example, continuous_update=False
        )
        self.metric = control(widgets.Dropdown, "Curve", 260)
        self.first = control(widgets.Dropdown, "Overlap of", 340)
        self.second = control(widgets.Dropdown, "and", 300)
        self.table = pandas.DataFrame()
        self._table, self._runs = widgets.HTML(layout={"overflow": "auto"}), widgets.HTML()
        self._grid = Grid(columns=2, width=920, row_height=250, one_legend=True)
        self._overlap = functools.lru_cache(1)(_overlap)
        controls = [self.filter, self.metric, self.first, self.second]
        self.children = (
            row(*controls[:2]),
            self.message,
            self._table,
            self._runs,
            self._grid.widget,
            row(*controls[2:]),
        )
        self._on(controls, self._show)
        with self._changing():
            self._show()

    def _show(self) -> None:
        facts = {name: entry.facts for name, entry in self._entries.items()}
        names, hints = matching(self.filter.value, facts, ("run", "status", *_NAMES_FIRST))
        entries = [self._entries[name] for name in names]
        unfinished = [e for e in entries if e.summary["status"] != "finished"]
        differing, groups = _grouped([e for e in entries if e not in unfinished])
        notes = ["No run matches."] * (not entries) + hints
        notes += [f"Left out: {problem}" for problem in self._damaged]
        if unfinished:
            notes.append(f"Not finished, so not counted: {', '.join(map(str, unfinished))}.")
        for label, own in groups.items():
            groups[label], repeats = _one_for_each_seed(own)
            notes += repeats
        self._say(" ".join(notes), bad=True)
        keys = {key for entry in entries for key in entry.rows if "/groups/" not in key}
        offer(self.metric, sorted(keys, key=lambda k: (k != _ACCURACY, k.startswith("layer/"), k)))
        offer(self.first, [entry.name for entry in entries])
        offer(self.second, [entry.name for entry in entries], otherwise=-1)
        self._tabulate(differing, groups)
        self._list(entries, groups)
        groups = groups or {str(entry): [entry] for entry in unfinished}
        styled = [(style, label, own) for style, (label, own) in enumerate(groups.items())]
        curves = [s for group in styled if (s := _mean_curve(*group, self.metric.value))]
        points = [
            Chart(label, "validation accuracy", [_point(*g, key) for g in styled], legend=False)
            for key, label in ((_SPEED, "measured samples per second"), (_SPARSITY, "sparsity"))
        ]
        over_time = Chart("step", self.metric.value or "", curves)
        self._charts = [over_time, *points, self._overlap_chart()]
        self._grid.show(self._charts)

    def _tabulate(self, differing: list[str], groups: dict[str, list[_Entry]]) -> None:
        records = []
        for own in groups.values():
            accuracy, spread = _mean_and_spread([entry.figure(_ACCURACY) for entry in own])
            means = {
                k: _mean_and_spread([e.figure(k) for e in own])[0] for k in (_SPARSITY, _SPEED)
            }
            figures = {"runs": len(own), _ACCURACY: accuracy, "deviation": spread, **means}
            settings = {key: own[0].config.get(key) for key in differing}
            records.append({**dict(list(settings.items())[:1]), **figures, **settings})
        self.table = pandas.DataFrame(records, index=list(groups))
        self._table.value = html_table([list(self.table), *(r.values() for r in records)])  # type: ignore[list-item]

    def _list(self, entries: list[_Entry], groups: dict[str, list[_Entry]]) -> None:
        labels = {entry: label for label, own in groups.items() for entry in own}
        each = [
            (
                e.name,
                labels.get(e, "not counted"),
                e.config.get("seed"),
                e.summary["status"],
                e.summary["step"],
                e.figure(_ACCURACY),
            )
            for e in entries
        ]
        listing = html_table([("run", "group", "seed", "status", "step", _ACCURACY), *each])
        self._runs.value = f"<details><summary>{len(each)} runs</summary>{listing}</details>"

    def _overlap_chart(self) -> Chart:
        series, note = [], "no layer in common"
        try:
            if self.first.value is not None:
                runs = (self._entries[dropdown.value].run for dropdown in (self.first, self.second))
                series = self._overlap(*runs)
        except InputError:
            note = "a run has no readable masks"
        labels = "layer, in order (dots: chance)", "overlap of the last masks"
        return Chart(*labels, series, note=note, legend=False)


def _grouped(entries: Sequence[_Entry]) -> tuple[list[str], dict[str, list[_Entry]]]:
    """The config keys that differ, and the groups, each named by as few of them as tell it
    apart."""
    keys = {key for entry in entries for key in entry.config if not _NO_EFFECT.fullmatch(key)}
    ordered = [*(k for k in _NAMES_FIRST if k in keys), *sorted(keys - {*_NAMES_FIRST})]

    def spelt(entry: _Entry, among: list[str]) -> str:
        words = (
            f"{entry.config.get(k)}" if k in ("method", "pattern") else f"{k}={entry.config.get(k)}"
            for k in among
        )
        return ", ".join(words)

    def kinds(among: list[str]) -> int:
        return len({spelt(entry, among) for entry in entries})

    differing, naming = [key for key in ordered if kinds([key]) > 1], list[str]()
    for key in differing:
        naming += [key] * (kinds([*naming, key]) > kinds(naming))
    groups: dict[str, list[_Entry]] = {}
    for entry in entries:
        groups.setdefault(spelt(entry, naming or ["method"]), []).append(entry)
    return differing, groups


def _one_for_each_seed(group: list[_Entry]) -> tuple[list[_Entry], list[str]]:
    """The first run of each seed, and a note on each of the others."""
    firsts: dict[str, _Entry] = {}
    notes = []
    for entry in group:
        seed = str(entry.config.get("seed"))
        if (first := firsts.setdefault(seed, entry)) is not entry:
            notes.append(f"{entry.name} repeats seed {seed} of {first.name}, so it is not counted.")
    return list(firsts.values()), notes


def _mean_and_spread(values: list[float]) -> tuple[float, float]:
    series = pandas.Series(values, dtype=float)
    return float(series.mean()), float(series.std())


def _mean_curve(style: int, label: str, entries: list[_Entry], key: str) -> Series | None:
    """Between a run's own rows it is interpolated, and beyond them it takes no part."""
    if not (curves := [entry.rows[key].dropna() for entry in entries if key in entry.rows]):
        return None
    together = pandas.concat(curves, axis=1).sort_index().interpolate("index", limit_area="inside")
    mean, spread = together.mean(axis=1), together.std(axis=1).fillna(0)
    return Series(label, mean.index.tolist(), mean.tolist(), "line", style, spread.tolist())


def _point(style: int, label: str, entries: list[_Entry], key: str) -> Series:
    x, _ = _mean_and_spread([entry.figure(key) for entry in entries])
    y, spread = _mean_and_spread([entry.figure(_ACCURACY) for entry in entries])
    return Series(label, [x], [y], "points", style, [np.nan_to_num(spread)])


def _overlap(first: Run, second: Run) -> list[Series]:
    """With what two independent masks of these densities would give."""
    ours, theirs = first.masks(), second.masks()
    pairs = [
        (a, b) for n, a in ours.items() if (b := theirs.get(n)) is not None and a.shape == b.shape
    ]
    if not pairs:
        return []
    measured = [float((a & b).sum() / (a | b).sum().clamp(min=1)) for a, b in pairs]
    densities = [(float(a.sum() / a.numel()), float(b.sum() / b.numel())) for a, b in pairs]
    chance = [p * q / (p + q - p * q or 1) for p, q in densities]
    places = [str(place) for place in range(1, len(pairs) + 1)]
    return [
        Series("overlap", places, measured, "bars", 6),
        Series("chance", places, chance, "points", 5),
    ]
