"""Times this experiment's training step beside the same model's dense one."""

import copy
import dataclasses
import statistics
import warnings

from workbench._errors import WorkbenchWarning
from workbench.training.experiment import Experiment

_ROUNDS, _SECONDS = 40, 5


def speed_against_dense(experiment: Experiment) -> float:
    """Dense time over ours in the sparse phase, on throw-away copies of the finalized model."""
    dense, ours = (experiment.learner_for(copy.deepcopy(experiment.learner.model)) for _ in "ab")
    for group in (*dense.optimizer.param_groups, *ours.optimizer.param_groups):
        group["lr"] *= 1e-3  # the same work, without fitting one batch until it underflows
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", WorkbenchWarning)  # all said when the run began
        schedule = dataclasses.replace(experiment.schedule, warmup=0, dense_finish=0)
        sparsifier = experiment.sparsify(ours, schedule)
    batch = next(experiment.training_batches())
    steps = [lambda: dense.step(batch), lambda: ours.step(batch)]
    times = experiment.hardware.interleave(steps, _ROUNDS, _SECONDS)
    sparsifier.finalize()
    return statistics.median(d / o for d, o in zip(*times, strict=True))
