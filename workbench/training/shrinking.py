"""`shrink.at`: cuts channels out of a run's model between two phases, and measures the gain."""

import copy
import statistics
from typing import TYPE_CHECKING

import torch
from torch import nn

from workbench._errors import InputError, about
from workbench.nn.modules.accelerated import as_stock
from workbench.patterns import Channel
from workbench.sparsity.selection import refusals
from workbench.sparsity.shrink import excluded_weights, shrink, shrink_report
from workbench.surgery.reindex import check_optimizers
from workbench.training.tasks import predict

if TYPE_CHECKING:
    from workbench.training.trainer import Trainer

_ROUNDS, _SECONDS = 100, 3


def check(trainer: "Trainer") -> None:
    """What would otherwise be refused only after a phase of training."""
    recipe, sparsifier = trainer.recipe, trainer.sparsifier
    if not (later_phases := recipe.phases[trainer.phase + 1 :]):
        return
    options, layers = recipe.settings.shrink, list(sparsifier._layers.values())
    by_channel = recipe.method.traits().prunes and any(
        isinstance(x.target, Channel) for x in layers
    )
    if options.sparsity is None and not by_channel:
        raise InputError("shrink.at needs shrink.sparsity, or masks of pattern=channel to go by.")
    with about("shrink"):
        excluded_weights(trainer.model, options.exclude)
        check_optimizers([trainer.optimizer])
    for phase in later_phases[: -1 if options.sparsity is None else None]:
        refusals.timeline(recipe.method, sparsifier._schedule, len(phase), layers)


def shrink_model(trainer: "Trainer") -> None:
    """In place, with the optimizer's state. It finalizes the sparsifier."""
    recipe, options = trainer.recipe, trainer.recipe.settings.shrink
    masks = trainer.sparsifier.masks() if options.sparsity is None else None
    with about("shrink"):
        shrink(
            trainer.sparsifier.finalize(),
            recipe.first_batch()[0],
            options.sparsity,
            optimizer=trainer.optimizer,
            masks=masks,
            score=options.score,
            allocation=options.allocation,
            exclude=options.exclude,
            calibration=recipe.calibration_batches(),
            loss_fn=recipe.loss,
        )


def copy_to_time(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model).eval()


def gains(trainer: "Trainer", before: nn.Module) -> dict[str, float]:
    """Latency is of one training batch's forward pass, in evaluation and on stock modules."""
    after, report = copy_to_time(trainer.model), shrink_report(trainer.model)
    inputs, _ = trainer.recipe.first_batch()
    with torch.no_grad(), trainer.hardware.autocast(), as_stock(before), as_stock(after):
        works = [lambda: predict(before, inputs), lambda: predict(after, inputs)]
        times = trainer.hardware.interleave(works, _ROUNDS, _SECONDS)
    metrics = {"shrink/difference": report.difference}
    for when, count, own in zip(("before", "after"), report.parameters, times, strict=True):
        metrics[f"shrink/parameters_{when}"] = count
        metrics[f"shrink/latency_ms_{when}"] = 1000 * statistics.median(own)
    return metrics
