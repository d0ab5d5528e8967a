"""Paired differences between a study's cases. A seed gives both the same start and batches."""

import itertools
import math
import statistics
from collections.abc import Sequence

from scipy import stats

from workbench._errors import about, require_choice
from workbench.studies.cases import Case
from workbench.studies.design import Comparison
from workbench.studies.results import Record, rows_of

_CONFIDENCE = 0.95


def differences(
    comparison: Comparison, cases: Sequence[Case], results: Sequence[Record]
) -> list[Record]:
    """A row for each case, against each baseline case that agrees with it in what both sweep."""
    with about("compare"):
        require_choice("metric", comparison.metric, dict.fromkeys(k for r in results for k in r))
    values = {
        case: {
            row["seed"]: float(row[comparison.metric])
            for row in rows_of(case, results)
            if comparison.metric in row
        }
        for case in cases
    }
    rows = []
    for arm, case, other in itertools.product(comparison.against, cases, cases):
        agrees = all(case.settings.get(key, own) == own for key, own in other.settings.items())
        seeds = [seed for seed in values[case] if seed in values[other]]
        if other.arm == arm != case.arm and agrees and seeds:
            gaps = [values[case][seed] - values[other][seed] for seed in seeds]
            named = {"arm": case.arm, **case.settings, "against": str(other)}
            rows.append({**named, "metric": comparison.metric, **_interval(gaps)})
    return rows


def _interval(gaps: list[float]) -> Record:
    """Student's. One seed has a difference, and no interval."""
    mean, count, low, high = sum(gaps) / len(gaps), len(gaps), None, None
    if count > 1 and math.isfinite(mean):
        error = statistics.stdev(gaps) / math.sqrt(count)
        reach = float(stats.t.ppf((1 + _CONFIDENCE) / 2, count - 1)) * error
        low, high = mean - reach, mean + reach
    return {"seeds": count, "difference": mean, "low": low, "high": high}
