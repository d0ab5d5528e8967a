"""Paired differences between a study's cases. A seed gives both the same start and batches."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from scipy import stats

from workbench._errors import about, require_choice
from workbench.studies.cases import Case
from workbench.studies.design import Comparison
from workbench.studies.results import Record, rows_of

_CONFIDENCE = 0.95


def differences(
    comparison: Comparison,
    cases: Sequence[Case],
    results: Sequence[Record],
    curves: Sequence[Record] = (),
) -> list[Record]:
    """A row for each metric and case, against each baseline case that agrees with it in what both
    sweep."""
    rows = []
    wanted = [(own, own, results) for own in comparison.metrics]
    for name, metric, table in wanted + [(f"mean {m}", m, curves) for m in comparison.over_time]:
        with about("compare"):
            require_choice("metric", metric, dict.fromkeys(key for row in table for key in row))
        values = {case: _by_seed(rows_of(case, table), metric) for case in cases}
        rows += _paired(comparison.against, name, values)
    return rows


def _by_seed(rows: Sequence[Record], metric: str) -> dict[Any, float]:
    found = defaultdict(list)
    for row in (own for own in rows if own.get(metric, "") != ""):
        found[row["seed"]].append(float(row[metric]))
    return {seed: sum(own) / len(own) for seed, own in found.items()}


def _paired(against: list[str], name: str, values: Mapping[Case, dict[Any, float]]) -> list[Record]:
    rows = []
    for arm, case, other in itertools.product(against, values, values):
        agrees = all(case.settings.get(key, own) == own for key, own in other.settings.items())
        seeds = [seed for seed in values[case] if seed in values[other]]
        if other.arm == arm != case.arm and agrees and seeds:
            gaps = [values[case][seed] - values[other][seed] for seed in seeds]
            named = {"arm": case.arm, **case.settings, "against": str(other)}
            rows.append({**named, "metric": name, **_interval(gaps)})
    return rows


def _interval(gaps: list[float]) -> Record:
    """Student's. One seed has a difference, and no interval."""
    mean, count, low, high = sum(gaps) / len(gaps), len(gaps), None, None
    if count > 1 and math.isfinite(mean):
        error = statistics.stdev(gaps) / math.sqrt(count)
        reach = float(stats.t.ppf((1 + _CONFIDENCE) / 2, count - 1)) * error
        low, high = mean - reach, mean + reach
    return {"seeds": count, "difference": mean, "low": low, "high": high}
