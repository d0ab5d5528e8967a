"""Reads back the folders that the W&B client keeps, one for each start of a run."""

import json
import subprocess
import sys
from pathlib import Path

_SECONDS = 60


def last_step(own: Path, run_id: str) -> int | None:
    """Of the starts before the one in `own`: -1 if they hold no row, and None if that is not known.

    The client writes whole blocks, so a kill loses the last rows that it was given.
    """
    files = set(own.parent.glob(f"*run-*-{run_id}*/run-{run_id}.wandb")) - set(own.glob("*"))
    for file in sorted(files, key=lambda path: path.stat().st_mtime_ns, reverse=True):
        if not file.stat().st_size:
            continue
        words = ["-m", "wandb", "leet", "history", str(file), "--keys", "step", "--last", "1"]
        try:
            said = subprocess.run(
                [sys.executable, "-P", *words], capture_output=True, check=True, timeout=_SECONDS
            )
            rows = json.loads(said.stdout)["rows"]
        except (subprocess.SubprocessError, ValueError, KeyError):
            return None
        if rows:
            return int(rows[-1]["step"])
    return -1
