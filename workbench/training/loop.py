"""The training loop, for the command line and for `wb.train` alike."""

import math

from tqdm.auto import tqdm

from workbench.training.experiment import Experiment
from workbench.training.metrics.recorder import Recorder
from workbench.training.runtime.signals import Signals


def fit(experiment: Experiment, recorder: Recorder, signals: Signals) -> None:
    """Goes on from the step at which `recorder` stands."""
    trainer, learner, hardware = (
        experiment.settings.trainer,
        experiment.learner,
        experiment.hardware,
    )
    reads_each_loss = not hardware.runs_ahead and experiment.ranks.count == 1
    taken = recorder.step

    with _progress_bar(experiment, taken) as bar:
        batches = experiment.training_batches(taken)
        for step in range(taken + 1, trainer.steps + 1):
            shrinks = step == experiment.phase.stop and bool(experiment.later_phases)
            evaluates = shrinks or trainer.due(trainer.eval_every, step)
            logs = step == 1 or evaluates or trainer.due(trainer.log_every, step)
            if logs:
                experiment.sparsifier._probe()  # so that a dense layer's flip rate is over one step

            began = hardware.mark()
            experiment.set_rate(step - 1)
            batch = next(batches)
            loss, others = learner.backward(batch)
            if reads_each_loss and not math.isfinite(loss):
                raise recorder.divergence(batch, step)
            learner.update()
            recorder.count(step, {"loss": loss, **others}, began)

            if logs:
                recorder.require_finite_losses(batch)
            if shrinks or trainer.due(trainer.snapshot_every, step):
                recorder.snapshot()
            if logs:
                recorder.measure(batch, evaluates)
            if shrinks:  # the snapshot and the metrics are from before, the checkpoint from after
                recorder.shrink()
            signalled = signals.arrived()
            if shrinks or signalled or trainer.due(trainer.checkpoint_every, step):
                recorder.require_finite_losses(batch)
                recorder.checkpoint()
            if step < trainer.steps:
                recorder.publish()
                if signalled:
                    signals.deliver()
            if logs:
                bar.set_postfix(recorder.headlines(), refresh=False)
            bar.update()
        recorder.conclude()


def _progress_bar(experiment: Experiment, taken: int) -> tqdm:
    name, trainer = experiment.settings.name, experiment.settings.trainer
    shown = trainer.progress and experiment.ranks.leads and taken < trainer.steps
    return tqdm(
        desc=name, total=trainer.steps, initial=taken, unit="step", mininterval=1, disable=not shown
    )
