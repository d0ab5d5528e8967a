"""`wb.runs`: the runs in a folder, as a table."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench._errors import InputError, needing_extra
from workbench.tracking.configs import flattened
from workbench.tracking.directory import DEFAULT_PARENT
from workbench.tracking.run import HEADLINES, Run

if TYPE_CHECKING:
    import pandas

_SETTINGS = ("model", "data", "method", "pattern", "sparsity", "schedule", "seed")
_SIGNS_OF_A_RUN = {"summary.json", "metrics.jsonl"}


def runs(folder: str | os.PathLike[str] = DEFAULT_PARENT) -> "pandas.DataFrame":
    """Lists runs in a pandas table, with each one's main settings and metrics.

    Args:
        folder: It is searched at any depth. A run that cannot be read has the status `damaged`.

    Example:
        >>> _ = wb.train("+exp=smoke", "trainer.steps=4", "out=study/first")
        >>> wb.runs("study")[["run", "method", "status"]].values.tolist()
        [['first', 'sr_ste', 'finished']]
    """
    with needing_extra("notebooks", "wb.runs"):
        import pandas
    columns = ["run", "status", "step", *_SETTINGS, *HEADLINES, "problem", "path"]
    return pandas.DataFrame([_row(name, path) for name, path in find_runs(folder)], columns=columns)


def find_runs(folder: str | os.PathLike[str]) -> Iterator[tuple[str, Path]]:
    """Each one's name below `folder`, and its path."""
    top = Path(folder).expanduser().absolute()
    if not top.is_dir():
        raise InputError(f"{top} is not a folder, so it holds no runs.")
    for place, inside, files in os.walk(top):
        if found := _SIGNS_OF_A_RUN & set(files):
            yield top.name if Path(place) == top else str(Path(place).relative_to(top)), Path(place)
        inside[:] = [] if found else sorted(name for name in inside if not name.startswith("."))


def _row(name: str, path: Path) -> dict[str, Any]:
    row = {"run": name, "path": str(path)}
    try:
        run = Run(path)
        summary, config = run.summary, flattened(run.config)
    except InputError as error:
        return {**row, "status": "damaged", "problem": str(error)}
    return {
        **{key: config.get(key) for key in _SETTINGS},
        **{key: summary["metrics"].get(key) for key in HEADLINES},
        **{"status": summary["status"], "step": summary["step"], "problem": summary.get("error")},
        **row,
    }
