"""Writes a run down: in its directory, in W&B and on its progress bar. Only rank 0 writes."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from workbench._errors import warn
from workbench.sparsity.sparsifier import Sparsifier
from workbench.tracking import checkpoints
from workbench.tracking.directory import RunDirectory
from workbench.tracking.wandb_mirror import WandbMirror, WandbSettings
from workbench.training.config.settings import Settings
from workbench.training.runtime.ranks import Ranks


class RunLog:
    """A step's `row` is gathered, then saved in its checkpoint, and only then published. So
    wherever a run is killed, a resume has each row up to its checkpoint."""

    mirror: WandbMirror

    def __init__(self, directory: RunDirectory, settings: Settings, ranks: Ranks) -> None:
        self.directory, self._settings, self._ranks = directory, settings, ranks
        self._trainer = settings.trainer
        self.resumed = False
        self.row: dict[str, float] = {}
        self._media: dict[str, Any] = {}
        self._unpictured = True  # a snapshot has been taken since W&B was last shown the masks

    @contextlib.contextmanager
    def open(self, checkpoint: Mapping[str, Any] | None, sweep: str | None) -> Iterator[None]:
        """Takes the run back to its checkpoint, and at the end records how it ended."""
        directory = self.directory
        try:
            self._start(checkpoint, sweep or directory.summary.get("sweep"))
            yield
            directory.update(status="finished")
        except (KeyboardInterrupt, SystemExit):  # the second is how submitit leaves, to requeue
            directory.close("interrupted")
            raise
        except BaseException as error:
            directory.close("failed", error=f"{type(error).__name__}: {error}")
            raise
        finally:
            if hasattr(self, "mirror"):
                self.mirror.finish(directory.summary)
                directory.close(directory.summary["status"], wandb=self.mirror.status)

    def _start(self, checkpoint: Mapping[str, Any] | None, sweep: str | None) -> None:
        directory, path, steps = self.directory, self.directory.path, self.directory.logged_steps()
        step, reached = checkpoint["step"] if checkpoint else -1, max(steps, default=-1)
        if checkpoint and self._ranks.leads and self._has_lost_rows(steps, checkpoint):
            warn(f"{path / 'metrics.jsonl'} has lost rows from before step {step}, for good.")
        ends = step == self._trainer.steps  # its last row is logged again, with the test's
        logged, repeated = directory.rewind(step, not ends), max(0, reached - step + ends)
        directory.update(sweep=sweep)
        wandb = self._settings.wandb if self._ranks.leads else WandbSettings("disabled")
        config, earlier = self._settings.as_dict(), directory.summary.get("wandb")
        self.mirror = WandbMirror(wandb, path, config, sweep, earlier, repeated)
        directory.update(wandb=self.mirror.status)
        self.resumed = bool(checkpoint)
        if checkpoint and (ends or not logged):
            self.row = checkpoint.get("row", logged)
            if not ends:
                self.publish(step)

    def _has_lost_rows(self, steps: list[int], checkpoint: Mapping[str, Any]) -> bool:
        earlier = [step for step in steps if step < checkpoint["step"]]
        if "earlier_rows" in checkpoint:
            return len(earlier) < checkpoint["earlier_rows"]
        since = range(max(earlier, default=0) + 1, checkpoint["step"])
        return any(self._trainer.due(self._trainer.log_every, step) for step in since)

    def snapshot(self, step: int, sparsifier: Sparsifier) -> None:
        bounds = self._trainer.snapshots_kept, 1e6 * self._trainer.snapshot_megabytes
        self.directory.save_snapshot(step, sparsifier, *bounds)
        self._unpictured = True

    def picture(self, step: int, sparsifier: Sparsifier) -> None:
        """W&B is shown the masks with the first row after each snapshot."""
        if self._unpictured:
            self._media = self.mirror.media(sparsifier, last=step == self._trainer.steps)
        self._unpictured = False

    def save_checkpoint(self, step: int, state: Mapping[str, Any]) -> Path:
        path, rows = self.directory.path, self.directory.rows_written
        state = {**state, "row": self.row, "earlier_rows": rows}
        checkpoints.save(path, step, state, self._trainer.checkpoints_kept, self._ranks.leads)
        self._ranks.wait()
        return checkpoints.file_of(path, step)

    def publish(self, step: int) -> None:
        if self.row:
            self.directory.log(step, self.row)
            self.mirror.log(step, self.row | self._media)
        self.row, self._media = {}, {}

    def progress_bar(self, taken: int) -> tqdm:
        name, steps = self._settings.name, self._trainer.steps
        shown = self._trainer.progress and self._ranks.leads and taken < steps
        return tqdm(
            desc=name, total=steps, initial=taken, unit="step", mininterval=1, disable=not shown
        )

    def headlines(self) -> dict[str, str]:
        latest = self.directory.summary["metrics"] | self.row
        return {k: f"{latest[k]:.3f}" for k in ("train/loss", "eval/accuracy") if k in latest}
