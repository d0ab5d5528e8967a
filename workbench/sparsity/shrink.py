"""`wb.shrink`: checks its arguments, and sees to a Sparsifier that holds the model."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from workbench._errors import InputError, require_choice, require_number, require_type, say, warn
from workbench.patterns import Channel, Unstructured
from workbench.sparsity.calibration.batches import Calibration, LossFn
from workbench.sparsity.engine import watch
from workbench.sparsity.selection.candidates import Globs, select
from workbench.sparsity.selection.registry import as_tensor
from workbench.sparsity.sparsify import listed_optimizers
from workbench.surgery import choice
from workbench.surgery.choice import Choice, Importance
from workbench.surgery.edits import Edits
from workbench.surgery.graph import Graph, require_plain
from workbench.surgery.report import ShrinkReport
from workbench.surgery.shrink import remove_channels

SCORES = ("l1", "l2", "saliency")
ALLOCATIONS = ("uniform", "global")

Model = TypeVar("Model", bound=nn.Module)

_reports: WeakKeyDictionary[nn.Module, ShrinkReport] = WeakKeyDictionary()


def shrink(
    model: Model,
    example_inputs: Any,
    sparsity: float | None = None,
    keep: Mapping[str, Any] | None = None,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    masks: Mapping[str, Tensor] | None = None,
    score: str | Importance = "l1",
    allocation: str = "uniform",
    exclude: Globs = None,
    calibration: Iterable[Any] | None = None,
    loss_fn: LossFn | None = None,
) -> Model:
    """Removes whole neurons and channels in place, which leaves smaller stock modules.

    Give one of `sparsity`, `keep` and `masks`. With none, it removes the channels whose weights are
    all zero. After an error nothing has changed. See docs/shrinking.md.

    Args:
        model: The model to shrink. It is also returned.
        example_inputs: The model's argument, or a tuple or a dict of them, with several samples.
        sparsity: The share of the channels to remove.
        keep: For each module's name, the indices of the outputs that stay.
        optimizer: An optimizer or a list of them, whose state is cut to match.
        masks: "channel" masks by parameter name. The channels that they prune are removed.
        score: What ranks the channels: "l1", "l2", "saliency", or a function from a weight to a
            score for each entry.
        allocation: "uniform" takes the same share of every layer. "global" ranks all together.
        exclude: Globs of the layers whose outputs stay whole.
        calibration, loss_fn: Batches and `loss_fn(model, batch)`, for "saliency". Without them it
            reads `.grad`.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
        >>> wb.shrink(model, torch.randn(2, 8), sparsity=0.75)[0]
        Linear(in_features=8, out_features=4, bias=True)
    """
    require_type("model", model, nn.Module, "a torch.nn.Module")
    require_plain(model)
    optimizers = listed_optimizers(optimizer)
    if any(watch.parameter_ids(o).isdisjoint(map(id, model.parameters())) for o in optimizers):
        raise InputError("the optimizer holds none of this model's parameters.")
    with torch.inference_mode(any(parameter.is_inference() for parameter in model.parameters())):
        rule = _rule(model, sparsity, keep, masks, allocation)
        importance = _importance(score, Calibration(model, calibration, loss_fn, None, seed=0))
        whole = excluded_weights(model, exclude)

        def choose(graph: Graph) -> Choice:
            scores = choice.channel_means(graph, importance, graph.producers)
            scores = np.nan_to_num(np.sqrt(scores) if score == "l2" else scores, nan=np.inf)
            return rule(graph, np.where(choice.dead(graph), -np.inf, scores))

        work = functools.partial(remove_channels, model, example_inputs, choose, whole, optimizers)
        _release(model, work)
        with Edits() as edits:
            _reports[model] = work(edits)
            edits.commit()
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
    if caveat := _reports[model].caveat():
        say(f"shrink: {caveat}")
    return model


def shrink_report(model: nn.Module) -> ShrinkReport:
    """Says what the latest `wb.shrink` of a model removed, and what it had to keep.

    Args:
        model: A model that has been through `wb.shrink`.

    Returns:
        A report that prints as a table. docs/shrinking.md lists its fields.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
        >>> wb.shrink_report(wb.shrink(model, torch.randn(2, 8), sparsity=0.75)).parameters
        (212, 56)
    """
    require_type("model", model, nn.Module, "a torch.nn.Module")
    if model not in _reports:
        raise InputError(f"this {type(model).__name__} has not been through wb.shrink.")
    return _reports[model]


def _rule(
    model: nn.Module, sparsity: Any, keep: Any, masks: Any, allocation: str
) -> Callable[[Graph, np.ndarray], Choice]:
    require_choice("allocation", allocation, ALLOCATIONS)
    ways = {"sparsity": sparsity, "keep": keep, "masks": masks}
    if len(given := [name for name, value in ways.items() if value is not None]) > 1:
        raise InputError(f"give either {given[0]} or {given[1]}, and not both.")
    if sparsity is not None:
        require_number("sparsity", sparsity, 0, 1)
        return functools.partial(
            choice.by_score, sparsity=sparsity, globally=allocation == "global"
        )
    if keep is not None:
        require_type("keep", keep, Mapping, "a mapping from module name to indices")
        return functools.partial(choice.by_name, keep=keep)
    require_type("masks", masks, Mapping | None, "a mapping from parameter name to mask")
    weights, checked = dict(model.named_parameters()), {}
    for name, mask in (masks or {}).items():
        require_choice("layer in masks", name, weights)
        checked[name] = as_tensor(mask, f"masks[{name!r}] must be given", weights[name].shape) != 0
    return functools.partial(choice.by_masks, masks=checked)


def _importance(score: str | Importance, data: Calibration) -> Importance:
    if callable(score):
        return lambda weight: as_tensor(
            score(weight.detach().clone()), "score must give a number for each entry", weight.shape
        )
    require_choice("score", score, SCORES)
    if score != "saliency":
        return lambda weight: weight.detach().double().abs() ** (2 if score == "l2" else 1)
    gradients = _gradients(data)
    return lambda weight: (weight.detach().double() * gradients.get(weight, 0)).abs()


def _gradients(data: Calibration) -> dict[Tensor, Tensor]:
    """Summed over the calibration batches, or else those of the last backward pass."""
    weights = [weight for weight in data.model.parameters() if weight.is_floating_point()]
    if not data.given and (last := {w: w.grad for w in weights if w.grad is not None}):
        return last
    if not (data.given and data.loss_fn and data.batches()):
        raise InputError(
            "score 'saliency' needs gradients: give calibration (a list of batches) and "
            "loss_fn(model, batch), or run a backward pass first."
        )
    sums: dict[Tensor, Any] = dict.fromkeys(weights, 0)
    with data.trial(evaluating=True), Edits() as undone:
        for weight in weights:
            undone.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_(True)
        for batch in data.batches():
            each = torch.autograd.grad(data.loss(batch), weights, materialize_grads=True)
            sums = {w: sums[w] + gradient for w, gradient in zip(weights, each, strict=True)}
    return sums


def excluded_weights(model: nn.Module, exclude: Globs) -> list[int]:
    """Their ids."""
    if exclude is None:
        return []
    candidates = select(model, Unstructured(), None, exclude)
    return [id(candidate.parameter) for candidate in candidates if candidate.skipped == "excluded"]


def _release(model: nn.Module, work: Callable[[Edits], object]) -> None:
    """Masks do not outlast their shapes. Finalizing cannot be undone, so `work` is rehearsed."""
    if not (holders := watch.holding(model.parameters())):
        return
    layers = [layer for sparsifier in holders for layer in sparsifier._settled().values()]
    with Edits() as rehearsal:
        work(rehearsal)
    if held := [x.name for x in layers if x.sparse and not isinstance(x.target, Channel)]:
        warn(
            f"wb.shrink finalizes the Sparsifier, which no longer holds {', '.join(held)}. Call "
            "wb.sparsify again to go on training them sparse."
        )
    for sparsifier in holders:
        sparsifier.finalize()
