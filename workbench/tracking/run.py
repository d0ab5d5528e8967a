"""Reads a run directory. docs/runs.md describes the format."""

import json
import os
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor

from workbench._errors import InputError, require_choice
from workbench.tracking.snapshots import read_snapshot

FORMAT = 1


class Run:
    """A run directory, finished or not. Each property reads the files afresh."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        if (found := self.summary.get("format")) != FORMAT:
            raise InputError(
                f"{self.path} has format {found}, and this version reads format {FORMAT}. "
                "Upgrade sparse-workbench."
            )

    @property
    def summary(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / "summary.json").read_bytes()))
        except (OSError, TypeError, ValueError) as error:
            raise InputError(
                f"{self.path} is not a run: no readable summary.json ({error})."
            ) from None

    @property
    def status(self) -> str:
        return self.summary["status"]

    @property
    def config(self) -> dict[str, Any]:
        return yaml.safe_load((self.path / "config.yaml").read_bytes())

    @property
    def history(self) -> list[dict[str, float]]:
        """The rows of metrics.jsonl, less a last line that is still being written."""
        lines = (self.path / "metrics.jsonl").read_bytes().split(b"\n")[:-1]
        return [json.loads(line) for line in lines]

    @property
    def mask_steps(self) -> list[int]:
        return sorted(int(path.stem[5:]) for path in self.path.glob("masks/step-*.safetensors"))

    def masks(self, step: int | None = None) -> dict[str, Tensor]:
        """The snapshot taken after `step`, one of `mask_steps`. By default, the last."""
        steps = self.mask_steps
        step = max(steps, default=0) if step is None else step
        require_choice("snapshot step", str(step), map(str, steps))
        return read_snapshot(step_file(self.path / "masks", step, ".safetensors"))

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        summary = self.summary
        return f"Run({str(self.path)!r}: {summary['status']} at step {summary['step']})"


def step_file(folder: Path, step: int, suffix: str) -> Path:
    return folder / f"step-{step:08d}{suffix}"


def load_run(path: str | os.PathLike[str]) -> Run:
    return Run(path)
