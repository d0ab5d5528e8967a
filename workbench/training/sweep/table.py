"""The mean and spread over seeds that a sweep ends with."""

import csv
import io
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from workbench._files import write_atomically
from workbench._table import table
from workbench.tracking.run import Run
from workbench.training.sweep.jobs import FORMAT, SweepJob

_PREFIXES = ("eval/", "test/", "mask/sparsity", "speed/vs_dense")


@dataclass(frozen=True)
class Row:
    """The jobs that differ only in their seed."""

    settings: dict[str, str]
    jobs: int
    finished: list[dict[str, float]]  # each one's last metrics

    def moments(self, metric: str) -> tuple[float | None, float | None]:
        """The mean and the sample standard deviation, where there are values enough."""
        values = [metrics[metric] for metrics in self.finished if metric in metrics]
        if not values:
            return None, None
        mean = sum(values) / len(values)
        if len(values) == 1:
            return mean, None
        return mean, statistics.stdev(values) if math.isfinite(mean) else math.nan


def over_seeds(jobs: Sequence[SweepJob]) -> list[Row]:
    groups: dict[tuple[tuple[str, str], ...], list[SweepJob]] = {}
    for job in jobs:
        others = tuple(item for item in job.settings.items() if item[0] != "seed")
        groups.setdefault(others, []).append(job)
    return [
        Row(dict(key), len(own), [Run(j.path).summary["metrics"] for j in own if j.finished])
        for key, own in groups.items()
    ]


def _metrics(rows: Sequence[Row]) -> list[str]:
    names = dict.fromkeys(name for row in rows for metrics in row.finished for name in metrics)
    return [name for prefix in _PREFIXES for name in names if name.startswith(prefix)]


def as_text(rows: Sequence[Row]) -> str:
    def cell(mean: float | None, spread: float | None) -> str:
        if mean is None:
            return "-"
        return f"{mean:.4g}" if spread is None else f"{mean:.4g} ± {spread:.2g}"

    metrics = _metrics(rows)
    lines = [[*rows[0].settings, "finished", *metrics]]
    for row in rows:
        cells = (cell(*row.moments(name)) for name in metrics)
        lines.append([*row.settings.values(), f"{len(row.finished)}/{row.jobs}", *cells])
    return table(lines)


def write_csv(rows: Sequence[Row], path: Path) -> None:
    metrics, text = _metrics(rows), io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    columns = (f"{name}_{moment}" for name in metrics for moment in ("mean", "std"))
    writer.writerow([*rows[0].settings, "jobs", "finished", *columns, "format"])
    for row in rows:
        cells = (value for name in metrics for value in row.moments(name))
        writer.writerow([*row.settings.values(), row.jobs, len(row.finished), *cells, FORMAT])
    write_atomically(path, text.getvalue().encode())
