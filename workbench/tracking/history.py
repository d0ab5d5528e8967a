"""Reads metrics.jsonl, which may be long, and whose last line may be half written."""

import json
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workbench._errors import InputError

Row = dict[str, float]

_READ_WHOLE = 4_000_000  # bytes
_STRETCHES = 600


def read_rows(path: Path, salvage: bool = False) -> list[Row]:
    """With `salvage`, a damaged line is left out."""
    try:
        lines = path.read_bytes().split(b"\n")[:-1]
    except OSError as error:
        raise InputError(f"cannot read the run's metrics: {error}.") from None
    rows = list(map(_row, lines))
    if None in rows[:-1] and not salvage:
        raise InputError(
            f"line {rows.index(None) + 1} of {path} is damaged. Resuming the run takes it out."
        )
    return list(filter(None, rows))


def is_cut_short(rows: list[Row], last_step: int) -> bool:
    """Of a finished run, whose last step is always logged."""
    return not rows or rows[-1]["step"] < last_step


def damage(run: Path, last_step: int) -> str | None:
    """Of the metrics of a finished run."""
    try:
        rows = read_rows(path := run / "metrics.jsonl")
    except InputError as error:
        return str(error).partition(". ")[0].rstrip(".")
    return f"{path} is cut short" if is_cut_short(rows, last_step) else None


def sample_rows(path: Path) -> list[Row]:
    """Enough rows to draw: from each stretch of a long file, its first row and its first
    evaluation."""
    if not path.is_file() or path.stat().st_size <= _READ_WHOLE:
        return read_rows(path)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        starts = {text.rfind(b"\n", 0, place) + 1 for place in _places(text)}
        rows = (_row(text[start : text.find(b"\n", start)]) for start in sorted(starts))
        return list(filter(None, rows))


def _places(text: mmap.mmap) -> Iterator[int]:
    end = max(0, text.rfind(b"\n"))
    stretch = end // _STRETCHES + 1
    for start in range(0, end, stretch):
        yield start
        if (found := text.find(b'"eval/', start, min(end, start + stretch))) >= 0:
            yield found
    yield end


def _row(line: bytes) -> Any:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and type(row.get("step")) is int else None
