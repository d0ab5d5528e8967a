"""Turns timings into the benchmark's rows, and rows into tables."""

import statistics
from collections.abc import Callable
from typing import Any

from workbench._table import table
from workbench._timing import interleave
from workbench.benchmarks.cases import Case

Row = dict[str, Any]
_PEER_SHARE = 6  # peers can be many times slower, and so get this many times fewer rounds


def timed_on_cpu(case: Case, rounds: int) -> Row:
    row = speed_row(
        case, interleave([case.dense, *case.other_dense, case.ours], case.rounds or rounds)
    )
    if case.peers:
        dense, *peers = interleave(
            [case.dense, *case.peers.values()], max(2, rounds // _PEER_SHARE)
        )
        gains = (statistics.median(d / p for d, p in zip(dense, own, strict=True)) for own in peers)
        row["peers"] = dict(zip(case.peers, gains, strict=True))
    return row


def speed_row(case: Case, times: list[list[float]]) -> Row:
    dense, ours = min(times[:-1], key=statistics.median), times[-1]
    low, middle, high = statistics.quantiles([d / o for d, o in zip(dense, ours, strict=True)])
    typical = statistics.fmean if case.rounds else statistics.median
    return {
        "work": case.work,
        "shape": case.shape,
        "tokens": case.tokens,
        "dense_ms": 1000 * typical(dense) / case.repeats,
        "ours_ms": 1000 * typical(ours) / case.repeats,
        "speedup": sum(dense) / sum(ours) if case.rounds else middle,
        "speedup_quartiles": [low, high],
        "error": case.error,
        "peers": {},
    }


def _cell(form: str, key: str) -> Callable[[Row], str]:
    return lambda row: "" if row[key] is None else form.format(row[key])


# For each part of the results, its columns: a key and a format, or a function of the row.
_TABLES: dict[str, dict[str, Any]] = {
    "speed": {
        "work": "work",
        "shape": "shape",
        "tokens": "tokens",
        "dense ms": ("{:.4g}", "dense_ms"),
        "ours ms": ("{:.4g}", "ours_ms"),
        "speed-up": ("{:.2f}x", "speedup"),
        "quartiles": ("{0[0]:.2f}-{0[1]:.2f}", "speedup_quartiles"),
        "error": ("{:.0e}", "error"),
        "peers": lambda row: ", ".join(f"{name} {x:.2f}x" for name, x in row["peers"].items()),
    },
    "scaling": {
        "layer": "work",
        "shape": "shape",
        "with": "change",
        "time": ("{:.2f}x", "ratio"),
        "dense time": ("{:.2f}x", "dense_ratio"),
    },
    "masks": {
        "make_mask": "pattern",
        "shape": "shape",
        "seconds": ("{:.3f}", "seconds"),
        "peak memory": ("{:.2f}x", "memory"),
    },
    "statistics": {
        "statistics in": "run",
        "step ms": ("{:.1f}", "step_ms"),
        "row ms": ("{:.1f}", "row_ms"),
        "without": ("{:.1f}", "bare_row_ms"),
        "interval": "interval",
        "share": ("{:.2%}", "share"),
    },
    "views": {
        "wb.explore": "work",
        "median ms": ("{:.0f}", "ms"),
        "slowest ms": ("{:.0f}", "slowest_ms"),
        "most kB sent": ("{:.0f}", "kb"),
    },
    "budget": {
        "convolution": "work",
        "shape": "shape",
        "unfolded MB": ("{:.0f}", "unfolded_mb"),
        "budget": "budget",
        "scratch MB": ("{:z.0f}", "scratch_mb"),
    },
}


def tables(results: dict[str, Any]) -> str:
    environment = results["environment"]
    on_gpu = "gpu" in environment
    form = "{gpu}, {backend}" if on_gpu else "{processor}, {instruction_set}, {threads} threads"
    parts = [f"{form.format(**environment)}, torch {environment['versions']['torch']}"]
    for name, columns in _TABLES.items():
        cells = [
            own if callable(own) else _cell("{}", own) if isinstance(own, str) else _cell(*own)
            for own in columns.values()
        ]
        if rows := results.get(name):
            parts.append(table([list(columns), *([cell(row) for cell in cells] for row in rows)]))
    if "memory" in results:
        line = "{shape}: dense {dense_mb:.0f} MB, ours {ours_mb:.0f} MB, {ratio:.2f}x"
        parts.append("peak memory of the step, " + line.format(**results["memory"]))
    return "\n\n".join(parts)
