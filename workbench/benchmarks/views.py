"""How soon the inspector answers, on a run with one large layer and a row for every step."""

import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from workbench.sparsity.sparsify import sparsify
from workbench.tracking.directory import RunDirectory
from workbench.views.explorer import COLOURINGS, Explorer, explore

_SNAPSHOTS, _EVALUATIONS, _OPENINGS = 6, 100, 3


def view_rows(side: int, steps: int) -> list[dict[str, Any]]:
    """Times are the kernel's. `kb` counts the picture and all of the charts' data."""
    with tempfile.TemporaryDirectory() as folder:
        _write_run(Path(folder), side, steps)
        rows = [_row(f"open a run of {steps:,} steps", lambda _: explore(folder), _OPENINGS)]
        view = explore(folder)
        for colour in COLOURINGS:
            for zoom, closeness in ((0, "whole"), (min(3, view.zoom.max), "exact")):
                view.colour.value, view.zoom.value = colour, zoom
                work = f"time slider, {side}x{side} by {colour}, {closeness}"
                rows.append(_row(work, lambda turn: _moved(view, turn), 2 * _SNAPSHOTS))
    return rows


def _moved(view: Explorer, turn: int) -> Explorer:
    view.time.value = turn % _SNAPSHOTS
    return view


def _row(work: str, act: Callable[[int], Explorer], turns: int) -> dict[str, Any]:
    times, sizes = [], []
    for turn in range(turns):
        began = time.perf_counter()
        view = act(turn)
        times.append(1000 * (time.perf_counter() - began))
        sizes.append(len(view.picture.value) + len(view._grid.widget._figure.value))
    return {
        "work": work,
        "ms": statistics.median(times),
        "slowest_ms": max(times),
        "kb": max(sizes) / 1000,
    }


def _write_run(path: Path, side: int, steps: int) -> None:
    layer = torch.nn.Linear(side, side, bias=False)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1 / side**0.5)
    sparsifier, directory = sparsify(layer, optimizer, "ste"), RunDirectory(path, {}, {})
    for taken in range(_SNAPSHOTS):
        directory.save_snapshot(taken * steps // (_SNAPSHOTS - 1), sparsifier, _SNAPSHOTS, 1e12)
        layer.weight.grad = torch.randn(side, side)
        optimizer.step()
    directory.update(status="finished", step=steps, layers={"weight": {"pattern": "2:4"}})
    stats = sparsifier.stats()
    with (path / "metrics.jsonl").open("w") as file:
        for step in range(1, steps + 1):
            row = {"step": step, "train/loss": step**-0.5, **stats}
            evaluates = step % (steps // _EVALUATIONS) == 0
            print(json.dumps(row | ({"eval/loss": step**-0.4} if evaluates else {})), file=file)
