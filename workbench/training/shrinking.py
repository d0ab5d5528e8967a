"""Shrinks a run's model, and measures it before and after."""

import copy
import statistics

import torch

from workbench.nn.modules.accelerated import as_stock
from workbench.sparsity.shrink import shrink_report
from workbench.training.experiment import Experiment
from workbench.training.tasks import predict

_ROUNDS, _SECONDS = 100, 3


def shrink_and_measure(experiment: Experiment) -> dict[str, float]:
    """Latency is of one training batch's forward pass, in evaluation and on stock modules."""
    model, hardware = experiment.learner.model, experiment.hardware
    before = copy.deepcopy(model).eval()
    experiment.shrink()
    after, report = copy.deepcopy(model).eval(), shrink_report(model)
    inputs, _ = experiment.first_batch()
    with torch.no_grad(), hardware.autocast(), as_stock(before), as_stock(after):
        works = [lambda: predict(before, inputs), lambda: predict(after, inputs)]
        times = hardware.interleave(works, _ROUNDS, _SECONDS)
    metrics = {"shrink/difference": report.difference}
    for when, count, own in zip(("before", "after"), report.parameters, times, strict=True):
        metrics[f"shrink/parameters_{when}"] = count
        metrics[f"shrink/latency_ms_{when}"] = 1000 * statistics.median(own)
    return metrics
