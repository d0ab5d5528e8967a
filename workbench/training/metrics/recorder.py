"""Measures a run and writes it down. Every rank makes every call, and rank 0 writes."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, SupportsFloat

from torch import Tensor

from workbench._errors import TrainingError, require_type
from workbench.data._source import Batch, Split
from workbench.sparsity.engine import shards
from workbench.sparsity.shrink import shrink_report
from workbench.surgery.resize import structure
from workbench.tracking import checkpoints
from workbench.tracking.directory import RunDirectory
from workbench.tracking.wandb_mirror import WandbMirror
from workbench.training import state
from workbench.training.callbacks import Event
from workbench.training.experiment import Experiment
from workbench.training.metrics import divergence
from workbench.training.metrics.buffer import MetricBuffer
from workbench.training.metrics.dense_comparison import compare_with_dense
from workbench.training.runtime import randomness
from workbench.training.shrinking import shrink_and_measure


class Recorder:
    """A step's row is gathered, then saved in its checkpoint, and only then logged. So wherever a
    run is killed, a resume has each row up to its checkpoint."""

    def __init__(
        self, experiment: Experiment, directory: RunDirectory, mirror: WandbMirror
    ) -> None:
        self._experiment, self._directory, self._mirror = experiment, directory, mirror
        self._trainer = experiment.settings.trainer
        self.step = 0
        self._tally = MetricBuffer(experiment.hardware, experiment.ranks)
        self._row: dict[str, float] = {}
        self._media: dict[str, Any] = {}
        self._unpictured = True  # a snapshot has been taken since W&B was last shown the masks

    def begin(self) -> None:
        experiment, trainer = self._experiment, self._trainer
        self.snapshot()
        self._directory.update(layers=self._layers())
        self._row = _named("dense", experiment.dense_metrics)
        pruned = any(layer.sparse for layer in experiment.sparsifier._layers.values())
        if not trainer.steps:
            self._describe_masks()
            self._row |= _named("eval", metrics := self._evaluate("eval"))
            self._row |= _named("pruned", metrics) if trainer.eval_before and pruned else {}
            self._after_evaluation()
            self.checkpoint()
            return
        if trainer.eval_before and pruned:
            self._row |= _named("pruned", self._evaluate("eval"))
        self.publish()

    def resume(self, checkpoint: Mapping[str, Any], logged: dict[str, float]) -> None:
        """logged: the row that the directory had for the checkpoint's step, if any."""
        experiment, self.step = self._experiment, checkpoint["step"]
        self._tally = MetricBuffer(
            experiment.hardware, experiment.ranks, checkpoint.get("unlogged", ())
        )
        self._directory.update(layers=self._layers())
        if self.step == self._trainer.steps:
            self._row = checkpoint.get("row", logged)
        elif not logged:
            self._row = checkpoint.get("row", {})
            self.publish()

    def count(self, step: int, metrics: Mapping[str, Tensor], began: Any) -> None:
        self._tally.add(step, metrics, began)
        self.step = self._directory.summary["step"] = step
        self._notify("on_step", _named("train", metrics))

    def require_finite_losses(self, batch: Batch) -> None:
        if (step := self._tally.read()) is not None:
            raise self.divergence(batch, step)

    def divergence(self, batch: Batch, step: int) -> TrainingError:
        with self._experiment.hardware.autocast():
            return divergence.explain_loss(self._experiment.learner.model, batch[0], step)

    def snapshot(self) -> None:
        bounds = self._trainer.snapshots_kept, 1e6 * self._trainer.snapshot_megabytes
        self._directory.save_snapshot(self.step, self._experiment.sparsifier, *bounds)
        self._unpictured = True

    def measure(self, batch: Batch, evaluates: bool) -> None:
        experiment = self._experiment
        means, seconds = self._tally.take()
        per_second = self._trainer.batch_size / experiment.own_samples / seconds
        units = experiment.task.units(batch)
        self._row = {
            **_named("train", means),
            "train/lr": float(experiment.learner.optimizer.param_groups[0]["lr"]),
            "speed/step_ms": 1000 * seconds,
            **{f"speed/{unit}_per_s": count * per_second for unit, count in units.items()},
        }
        self._describe_masks()
        if evaluates:
            self._row |= _named("eval", self._evaluate("eval"))
            self._after_evaluation()

    def shrink(self) -> None:
        self._row |= shrink_and_measure(self._experiment)
        after = self._evaluate("eval")
        headline = "accuracy" if "accuracy" in after else "loss"
        self._row[f"shrink/{headline}_after"] = after[headline]
        reports = self._directory.summary.get("shrink_reports", {})
        reports[str(self.step)] = repr(shrink_report(self._experiment.learner.model))
        self._directory.update(shrink_reports=reports, layers=self._layers())

    def checkpoint(self) -> None:
        experiment, path = self._experiment, self._directory.path
        # Or it would displace a good one.
        divergence.require_finite_weights(experiment.learner.model, self.step)
        whole = {**state.capture(experiment), "row": self._row, "unlogged": self._tally.steps}
        whole["earlier_rows"] = self._directory.rows_written
        kept = self._trainer.checkpoints_kept
        checkpoints.save(path, self.step, whole, kept, experiment.ranks.leads)
        experiment.ranks.wait()
        self._notify("on_checkpoint", dict(self._row), checkpoints.file_of(path, self.step))

    def publish(self) -> None:
        if self._row:
            self._directory.log(self.step, self._row)
            self._mirror.log(self.step, self._row | self._media)
        self._row, self._media = {}, {}

    def conclude(self) -> None:
        """What happens once, after the last step, and goes into its row."""
        experiment, model = self._experiment, self._experiment.learner.model
        self._directory.update(structure=structure(model))
        if (graphs := experiment.learner.graphs) and graphs.passes:
            self._directory.update(cuda_graphs=graphs.describe())
        with shards.gathering_on_host():
            weights = {key: shards.whole(own) for key, own in model.state_dict().items()}
        self._directory.save_model(weights)
        self._row |= _named("test", self._evaluate("test"))
        if self._trainer.compare_dense and self.step and experiment.ranks.count == 1:
            speeds, race = compare_with_dense(experiment)
            self._row |= speeds
            self._directory.update(dense_comparison=race)
        self.publish()

    def headlines(self) -> dict[str, str]:
        latest = self._directory.summary["metrics"] | self._row
        return {k: f"{latest[k]:.3f}" for k in ("train/loss", "eval/accuracy") if k in latest}

    def _describe_masks(self) -> None:
        experiment = self._experiment
        with randomness.borrowed(experiment.hardware):  # they trace the model, once in a process
            statistics = experiment.sparsifier.stats()
        if not all(map(math.isfinite, statistics.values())):
            divergence.require_finite_weights(experiment.learner.model, self.step)
        self._row |= statistics
        self._directory.summary["layers"] = self._layers()
        if self._unpictured and not experiment.sharded:  # which rank 0 could not gather alone
            last = self.step == self._trainer.steps
            self._media = self._mirror.media(experiment.sparsifier, last)
        self._unpictured = False

    def _layers(self) -> dict[str, dict[str, object]]:
        return {name: asdict(own) for name, own in self._experiment.sparsifier.report().items()}

    def _evaluate(self, split: Split) -> dict[str, float]:
        experiment = self._experiment
        metrics = experiment.evaluate(split)
        if not math.isfinite(metrics.get("loss", 0)):
            batches = experiment.data.batches(split, experiment.own_samples)
            raise self.divergence(next(experiment.hardware.feed(batches)), self.step)
        return metrics

    def _after_evaluation(self) -> None:
        self._notify("on_evaluation", self._row)
        for name, value in self._row.items():  # a callback may have added some
            require_type(f"the metric {name}", value, SupportsFloat, "a number")
            self._row[name] = value if type(value) is int else float(value)

    def _notify(self, hook: str, metrics: dict[str, Any], path: Path | None = None) -> None:
        experiment, learner = self._experiment, self._experiment.learner
        for callback in (own for own in experiment.callbacks if hasattr(own, hook)):
            parts = learner.model, learner.optimizer, experiment.sparsifier
            where = path or self._directory.path
            getattr(callback, hook)(Event(self.step, *parts, metrics, where, experiment.ranks.rank))


def _named(prefix: str, metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}
