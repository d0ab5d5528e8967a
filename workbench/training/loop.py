"""The training loop, for the command line and for `wb.train` alike."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from workbench._errors import TrainingError
from workbench.data._source import Batch, Split
from workbench.sparsity.shrink import shrink_report
from workbench.surgery.resize import structure
from workbench.tracking.directory import RunDirectory
from workbench.tracking.wandb_mirror import WandbMirror
from workbench.training import divergence
from workbench.training.dense_comparison import speed_against_dense
from workbench.training.evaluation import evaluate
from workbench.training.experiment import Experiment
from workbench.training.shrinking import shrink_and_measure


@dataclass(frozen=True)
class _Step:
    """What a step leaves to be read when the next row is logged, so that it need not wait."""

    number: int
    loss: Tensor
    others: dict[str, Tensor]
    began: Any
    ended: Any


def fit(experiment: Experiment, directory: RunDirectory, mirror: WandbMirror) -> None:
    trainer, learner = experiment.settings.trainer, experiment.learner
    hardware, batches = experiment.hardware, experiment.training_batches()
    groups = learner.optimizer.param_groups
    full_rates = [group["lr"] for group in groups]
    recent: list[_Step] = []  # since the last row
    _snapshot(experiment, directory, 0)
    unpictured = True  # whether a snapshot has been taken since W&B was last shown the masks
    directory.update(layers=_layers(experiment))

    with _progress_bar(experiment) as bar:
        for step in range(1, trainer.steps + 1):
            sparsifier = experiment.sparsifier
            shrinks = step == experiment.phase.stop < trainer.steps
            evaluates = shrinks or trainer.due(trainer.eval_every, step)
            logs = step == 1 or evaluates or trainer.due(trainer.log_every, step)
            if logs:
                sparsifier._probe()  # so that a dense layer's flip rate is over one step too

            began = hardware.mark()
            factor = experiment.rate_factor(step - 1)
            for group, rate in zip(groups, full_rates, strict=True):
                group["lr"] = rate * factor
            batch = next(batches)
            loss, accuracy = learner.backward(batch)
            if not hardware.runs_ahead and not math.isfinite(loss):
                raise _divergence(experiment, batch, step)
            learner.update()
            recent.append(_Step(step, loss, accuracy, began, hardware.mark()))
            directory.summary["step"] = step

            saves = trainer.due(trainer.checkpoint_every, step)
            if hardware.runs_ahead and (logs or saves):
                _require_finite_losses(experiment, recent, batch)
            if shrinks or trainer.due(trainer.snapshot_every, step):
                _snapshot(experiment, directory, step)
                unpictured = True
            if saves:
                _checkpoint(experiment, directory, step)
            if logs:
                row = _training_metrics(experiment, recent, batch)
                recent.clear()
                if not all(map(math.isfinite, row.values())):
                    divergence.require_finite_weights(learner.model, step)
                directory.summary["layers"] = _layers(experiment)
                if evaluates:
                    row |= _evaluate(experiment, "eval", step)
                media = mirror.media(sparsifier, step == trainer.steps) if unpictured else {}
                unpictured = False
                if shrinks:
                    row |= _shrink(experiment, directory, step)
                if step == trainer.steps:
                    row |= _conclude(experiment, directory, step)
                directory.log(step, row)
                mirror.log(step, row | media)
                latest = directory.summary["metrics"]
                shown = [key for key in ("train/loss", "eval/accuracy") if key in latest]
                bar.set_postfix({key: f"{latest[key]:.3f}" for key in shown}, refresh=False)
            bar.update()


def _progress_bar(experiment: Experiment) -> tqdm:
    settings = experiment.settings
    hidden = not settings.trainer.progress
    return tqdm(
        desc=settings.name, total=settings.trainer.steps, unit="step", mininterval=1, disable=hidden
    )


def _snapshot(experiment: Experiment, directory: RunDirectory, step: int) -> None:
    trainer = experiment.settings.trainer
    bounds = trainer.snapshots_kept, 1e6 * trainer.snapshot_megabytes
    directory.save_snapshot(step, experiment.sparsifier, *bounds)


def _layers(experiment: Experiment) -> dict[str, dict[str, object]]:
    return {name: asdict(record) for name, record in experiment.sparsifier.report().items()}


def _read(scalars: Iterable[Tensor]) -> list[float]:
    return torch.stack(list(scalars)).tolist()


def _training_metrics(
    experiment: Experiment, recent: list[_Step], batch: Batch
) -> dict[str, float]:
    seconds = statistics.fmean(experiment.hardware.seconds(s.began, s.ended) for s in recent)
    units = experiment.task.units(batch)
    return {
        "train/loss": statistics.fmean(_read(step.loss for step in recent)),
        **{
            f"train/{k}": statistics.fmean(_read(s.others[k] for s in recent))
            for k in recent[0].others
        },
        "train/lr": float(experiment.learner.optimizer.param_groups[0]["lr"]),
        "speed/step_ms": 1000 * seconds,
        **{f"speed/{unit}_per_s": count / seconds for unit, count in units.items()},
        **experiment.sparsifier.stats(),
    }


def _require_finite_losses(experiment: Experiment, recent: list[_Step], batch: Batch) -> None:
    for step, loss in zip(recent, _read(step.loss for step in recent), strict=True):
        if not math.isfinite(loss):
            raise _divergence(experiment, batch, step.number)


def _divergence(experiment: Experiment, batch: Batch, step: int) -> TrainingError:
    with experiment.hardware.autocast():
        return divergence.explain_loss(experiment.learner.model, batch[0], step)


def _evaluate(experiment: Experiment, split: Split, step: int) -> dict[str, float]:
    with experiment.hardware.autocast():
        metrics = evaluate(experiment.task, experiment.learner.model, experiment.batches(split))
    if not math.isfinite(metrics["loss"]):
        raise _divergence(experiment, next(experiment.batches(split)), step)
    return {f"{split}/{name}": value for name, value in metrics.items()}


def _checkpoint(experiment: Experiment, directory: RunDirectory, step: int) -> None:
    learner = experiment.learner
    divergence.require_finite_weights(learner.model, step)  # or it would displace a good one
    state = {
        "model": learner.model.state_dict(),
        "structure": structure(learner.model),
        "optimizer": learner.optimizer.state_dict(),
        "sparsifier": experiment.sparsifier.state_dict(),
        "scaler": learner.scaler.state_dict(),
        **experiment.hardware.random_state(),
    }
    directory.save_checkpoint(step, state)


def _shrink(experiment: Experiment, directory: RunDirectory, step: int) -> dict[str, float]:
    """This step's other metrics and its snapshot are from before, and its checkpoint from after."""
    metrics = shrink_and_measure(experiment)
    metrics["shrink/accuracy_after"] = _evaluate(experiment, "eval", step)["eval/accuracy"]
    reports = directory.summary.get("shrink_reports", {})
    reports[str(step)] = repr(shrink_report(experiment.learner.model))
    directory.update(shrink_reports=reports, layers=_layers(experiment))
    _checkpoint(experiment, directory, step)
    return metrics


def _conclude(experiment: Experiment, directory: RunDirectory, step: int) -> dict[str, float]:
    """What happens once, after the last step."""
    directory.update(structure=structure(experiment.learner.model))
    directory.save_model(experiment.learner.model.state_dict())
    metrics = _evaluate(experiment, "test", step)
    if experiment.settings.trainer.compare_dense:
        metrics["speed/vs_dense"] = speed_against_dense(experiment)
    return metrics
