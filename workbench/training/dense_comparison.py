"""Times this experiment's training step beside the same model's dense one."""

import copy
import statistics

from workbench.nn._accelerated import decelerate
from workbench.training.experiment import Experiment

_ROUNDS, _SECONDS = 40, 5


def speed_against_dense(experiment: Experiment) -> float:
    """Dense time over ours, for steps that go on from the end of the run at its target sparsity.

    It finalizes the model, and gives it back the weights that the run ended with.
    """
    ours, sparsifier = experiment.learner, experiment.sparsifier
    final = copy.deepcopy(ours.model.state_dict())
    dense = experiment.learner_for(copy.deepcopy(ours.model))
    for module in dense.model.modules():
        decelerate(module)
    for theirs, own in zip(dense.optimizer.param_groups, ours.optimizer.param_groups, strict=True):
        # The same work, without fitting one batch until it underflows.
        theirs["lr"] = own["lr"] = theirs["lr"] * 1e-3
    sparsifier._hold_target()
    batch = experiment.first_batch()
    try:
        steps = [lambda: dense.step(batch), lambda: ours.step(batch)]
        times = experiment.hardware.interleave(steps, _ROUNDS, _SECONDS)
    finally:
        sparsifier.finalize().load_state_dict(final)
    return statistics.median(d / o for d, o in zip(*times, strict=True))
