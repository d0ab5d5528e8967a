"""`wb.sparsify`: checks everything first, and only then touches the model."""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from workbench import backends
from workbench._errors import (
    InputError,
    name_of,
    require_choice,
    require_int,
    require_type,
    say,
    warn,
)
from workbench._internals.torch import takes_hooks
from workbench.backends import rules
from workbench.nn.compressed.swap import leave_fused_paths
from workbench.nn.modules import adapters
from workbench.patterns import _parse
from workbench.patterns._protocol import is_adjustable
from workbench.sparsity import methods, schedules
from workbench.sparsity.calibration.batches import Calibration, LossFn
from workbench.sparsity.compressed import admission
from workbench.sparsity.compressed.admission import Unsaid
from workbench.sparsity.compressed.param import CompressedParam
from workbench.sparsity.engine import allotting, carried, permutation, placement, watch
from workbench.sparsity.engine.context import Context
from workbench.sparsity.engine.proposals import obeys
from workbench.sparsity.engine.sparse_param import SparseParam
from workbench.sparsity.engine.updater import MaskUpdater
from workbench.sparsity.interface.layers import Layers
from workbench.sparsity.interface.score import Score
from workbench.sparsity.selection import refusals, slicing
from workbench.sparsity.selection.allocation import allocate
from workbench.sparsity.selection.candidates import Candidate, Globs, LayerSettings, select
from workbench.sparsity.sparsifier import Sparsifier
from workbench.sparsity.stats import statistics
from workbench.surgery.edits import Edits

_Arguments = ParamSpec("_Arguments")


def _for_training(function: Callable[_Arguments, Sparsifier]) -> Callable[_Arguments, Sparsifier]:
    """Leaves inference mode, whose tensors no later step could update, unless the model is of
    it."""

    @functools.wraps(function)
    def outside(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Sparsifier:
        model = args[0] if args else kwargs.get("model")
        weights = model.parameters() if isinstance(model, nn.Module) else ()
        if not torch.is_inference_mode_enabled() or any(w.is_inference() for w in weights):
            return function(*args, **kwargs)
        with torch.inference_mode(False):
            return function(*args, **kwargs)

    return outside


@_for_training
def sparsify(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    method: methods.Spelling = "magnitude",
    pattern: _parse.Spelling = Unsaid("2:4"),  # noqa: B008
    sparsity: float | None = None,
    schedule: schedules.Spelling = None,
    allocation: allotting.Allocation | None = None,
    total_steps: int | None = None,
    layers: Globs | LayerSettings = None,
    exclude: Globs = None,
    masks: Mapping[str, Tensor] | None = None,
    calibration: Iterable[Any] | None = None,
    loss_fn: LossFn | None = None,
    permute: bool = False,
    example_inputs: Any = None,
    backend: str = "auto",
    seed: int = 0,
    algorithm: str | None = None,
    memory_budget: slicing.Budgets = None,
    serialization: slicing.Serialization = None,
) -> Sparsifier:
    """Makes a model sparse in place, and keeps it so as the optimizer steps.

    Your training loop does not change. A second call on the same weights replaces the first.

    Args:
        model: Any `torch.nn.Module`. Of a peft model, the base weights are pruned.
        optimizer: The one that trains it, or a list of them. With None, it prunes once. Its
            `state_dict` then holds the masks too, so a checkpoint of the two resumes exactly.
        method: A name such as "sr_ste" or "rigl", an object from `wb.methods`, or a function.
        pattern: Which masks are legal: "2:4", "2:4t", "unstructured", "block:4x4" and so on.
            Given neither this nor `sparsity`, a model with `CompressedLinear` layers keeps their
            patterns, and its other layers stay dense.
        sparsity: The share of the weights to remove, if the pattern does not fix it.
        schedule: When to prune: a name, an object from `wb.schedules`, or a function. By default,
            the method's own.
        allocation: How the layers share the sparsity: "uniform", "erk", "global", "lamp", "owl",
            an object from `wb.allocations`, or a function. By default, the method's own.
        total_steps: The length of the run, which most schedules need.
        layers: Globs on module or parameter names, for those to prune. As a dict, it gives each
            glob its own settings.
        exclude: Globs for those to leave dense.
        masks: The masks to start from, by parameter name.
        calibration: Batches, for the methods that look at data.
        loss_fn: `loss_fn(model, batch)`, for the same methods.
        permute: Reorder the channels first, so that N:M keeps larger weights.
        example_inputs: An input of the model, which `permute` and SynFlow need.
        backend: What multiplies: "auto" takes the fastest, and "masked" is plain torch.
        seed: For random masks.
        algorithm: How a transposable mask is chosen: "greedy" or "best".
        memory_budget: The scratch memory that a layer may take, such as "64MB".
        serialization: How layers work in slices. See docs/memory.md for these two.

    Returns:
        The `Sparsifier`, which has the masks, the report and the statistics.

    Example:
        >>> model = nn.Linear(64, 64)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> sparsifier = wb.sparsify(model, optimizer, method="sr_ste", pattern="2:4")
        >>> model(torch.randn(8, 64)).square().mean().backward()
        >>> optimizer.step()
        >>> sparsifier.stats()["mask/sparsity"]
        0.5
    """
    require_type("model", model, nn.Module, "a torch.nn.Module")
    optimizers = listed_optimizers(optimizer)
    method = methods.make_method(method)
    schedule = schedules.make_schedule(schedule, method.default_schedule())
    require_int("seed", seed, least=0)
    backends.check_name(backend)
    require_type("permute", permute, bool, "True or False")
    if total_steps is not None:
        require_int("total_steps", total_steps)
    if not optimizers:
        refusals.check_one_shot(method, schedule)

    stored = admission.stored_patterns(model)
    default = admission.pattern_for(stored, pattern, sparsity, algorithm)
    candidates = select(model, default, layers, exclude, with_compressed=True)
    unsaid = bool(stored) and isinstance(pattern, Unsaid) and sparsity is None
    admission.settle_patterns(candidates, default, unsaid)
    selected = [candidate for candidate in candidates if not candidate.skipped]
    if not selected:
        reasons = "; ".join(f"{c.name} ({c.skipped})" for c in candidates[:8])
        raise InputError(f"there is no layer to prune: {reasons or 'the model has no weights'}.")
    slicing.assign(candidates, serialization, memory_budget)
    has_target = any(is_adjustable(c.pattern) and c.pattern.sparsity for c in selected)
    for candidate in selected:
        candidate.pattern = refusals.without_target(method, candidate.pattern)
    chosen = [_layer_for(candidate, backend) for candidate in selected]
    compressed = [layer for layer in chosen if isinstance(layer, CompressedParam)]
    for stored_layer in compressed:
        admission.check_call(stored_layer, method, allocation, masks, permute)
    if compressed and allotting.is_default(allocation):
        allocation = "uniform"
    refusals.check_offloaded(chosen, bool(optimizers), permute)
    given = _checked_masks({} if masks is None else masks, chosen, method)
    for layer in chosen:
        refusals.check_pattern(method, schedule, layer.target, layer.name)
    pooled = [x for x, c in zip(chosen, selected, strict=True) if not c.own_sparsity]
    defaulted = pooled if allotting.is_default(allocation) else []
    allocation = allotting.resolved(allocation, method, (layer.target for layer in pooled))
    allocate(allocation, pooled)

    timeline = refusals.timeline(method, schedule, total_steps, chosen)
    data = Calibration(model, calibration, loss_fn, example_inputs, seed)
    context = Context(model, timeline, data, seed)
    shares = _share_out(chosen, optimizers, adapters.parameter_ids(model))
    for own, share in shares:
        for layer in share:
            layer.context = context
            if own is not None:
                layer.optimizer = weakref.ref(own)
    for stored_layer in compressed:
        admission.check_start(stored_layer, method, timeline)
    refusals.check_timeline(method, timeline, chosen, bool(optimizers))
    refusals.check_adapted(method, chosen, bool(optimizers), permute)
    method.setup(views := Layers(chosen, f"method {method.name!r}"))
    if Score(method.traits().score).needs_inputs:
        views.require_data("inputs")
    if hasattr(allocation, "setup"):
        allocation.setup(Layers(pooled, f"allocation {name_of(allocation)!r}"))
    if has_target and method.traits().finds_sparsity:
        warn(f"method {method.name!r} finds its own sparsity, and ignores the one given.")
    if permute:
        permutation.check(chosen, method, optimizers, bool(given))
    deferred = permute and permutation.is_deferred(chosen)

    joint = method.traits().together or allocation not in ("uniform", "erk")
    updaters = [
        MaskUpdater(own, chosen if joint else own, method, backend, given) for _, own in shares
    ]
    groups = [group for own in optimizers for group in own.param_groups]
    parcel = _resumable(carried.find(groups), method, chosen)
    if parcel and not carried.differing(parcel, chosen):  # which a first mask would spoil
        for earlier in watch.holding(layer.parameter for layer in chosen):
            earlier._release(ship=False)
    else:
        with Edits() as edits:
            if permute and not deferred:
                permutation.permute(chosen, optimizers, edits)
            _start(updaters[:1] if joint else updaters, candidates, given)
            edits.commit()
        for updater in updaters:
            updater.resume()
    leave_fused_paths(model)
    hooks = permutation.defer(chosen, optimizers) if deferred else []  # ahead of the Sparsifier's
    sparsifier = Sparsifier(schedule, candidates, updaters, [o for o, _ in shares if o is not None])
    sparsifier._handles += hooks
    sparsifier._defaulted = defaulted if allocation == "global" else []
    carried.take(groups)
    if parcel and carried.differing(parcel, chosen):
        carried.warn_not_resumed()
    elif parcel:
        sparsifier._carrier.resume(parcel)
        sparsifier._resumed = True
        say(f"the masks go on from step {chosen[0].step}, where the optimizer's state has them")
    return sparsifier


def _layer_for(candidate: Candidate, name: str) -> SparseParam:
    if candidate.offloaded:  # which is chosen on one device and kept on another
        return SparseParam(candidate, backends.MASKED)
    backend = backends.resolve(name, candidate.parameter.device, rules.of(candidate.pattern))
    if candidate.compressed:
        return CompressedParam(candidate, backends.MASKED)
    return SparseParam(candidate, backend)


def _resumable(
    parcel: carried.Parcel | None, method: methods.Method, layers: list[SparseParam]
) -> carried.Parcel | None:
    """Frozen weights that differ may be waiting for the method to prune them as it did before."""
    if parcel is None:
        return None
    if reason := carried.objection(parcel, method.name, layers):
        carried.warn_not_resumed(reason)
    elif any(layer.parameter.requires_grad for layer in carried.differing(parcel, layers)):
        carried.warn_not_resumed()
    else:
        return parcel
    return None


def listed_optimizers(given: Any) -> list[Optimizer]:
    optimizers = (
        [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    )
    return [_unwrapped(optimizer) for optimizer in optimizers]


def _unwrapped(optimizer: Any) -> Optimizer:
    """accelerate, Lightning and Fabric each hand out a wrapper whose `step` calls the real one."""
    while not takes_hooks(optimizer) and hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    require_type("optimizer", optimizer, Optimizer, "a torch optimizer, a list of them or None")
    if not takes_hooks(optimizer):
        raise InputError(
            f"a {type(optimizer).__name__} takes no hooks, since it never calls "
            "Optimizer.__init__. Give the optimizer that it wraps."
        )
    return optimizer


def _share_out(
    layers: list[SparseParam], optimizers: list[Optimizer], of_adapters: set[int]
) -> list[tuple[Optimizer | None, list[SparseParam]]]:
    """Each optimizer with the layers that it updates. Frozen layers keep time with the first."""
    if not optimizers:
        return [(None, layers)]
    owners: dict[str, Optimizer] = {}
    for optimizer in optimizers:
        ids = watch.parameter_ids(optimizer)
        for layer in layers:
            if (
                id(layer.parameter) in ids
                and owners.setdefault(layer.name, optimizer) is not optimizer
            ):
                raise InputError(f"{layer.name} is in two of the optimizers; it can follow one.")
    used = list(dict.fromkeys(owners.values()))
    used = used or [own for own in optimizers if watch.parameter_ids(own) & of_adapters][:1]
    if not used:
        raise InputError(
            "the optimizer holds none of the weights to prune. Build it from this model's "
            "parameters, or pass optimizer=None to prune once."
        )
    return [(o, [x for x in layers if owners.get(x.name, used[0]) is o]) for o in used]


def _checked_masks(
    masks: Mapping[str, Tensor], layers: list[SparseParam], method: methods.Method
) -> dict[str, Tensor]:
    """A layer whose pattern has no sparsity yet takes its mask's."""
    require_type("masks", masks, Mapping, "a mapping from parameter name to mask")
    if masks and not method.traits().prunes:
        raise InputError(f"method {method.name!r} takes no masks. To hold them, use 'magnitude'.")
    by_name = {layer.name: layer for layer in layers}
    checked = {}
    for name, mask in masks.items():
        require_choice("layer in masks", name, by_name)
        layer, checked[name] = by_name[name], torch.as_tensor(mask) != 0
        shape, expected = tuple(checked[name].shape), tuple(layer.parameter.shape)
        if shape != expected:
            raise InputError(f"masks[{name!r}] has shape {shape}, and the weight {expected}.")
        if not obeys(layer, layer.layout(checked[name])):
            raise InputError(f"masks[{name!r}] does not obey pattern '{layer.pattern}'.")
        if is_adjustable(layer.target) and layer.target.sparsity is None:
            layer.target = layer.pattern = layer.target.at(statistics.sparsity(checked[name]))
    return checked


def _start(
    updaters: list[MaskUpdater], candidates: list[Candidate], given: dict[str, Tensor]
) -> None:
    """Takes over from any earlier call on these weights, and prunes what is due now."""
    method = updaters[0].method
    layers = {id(layer.parameter): layer for updater in updaters for layer in updater.peers}
    earlier = watch.holding(layer.parameter for layer in layers.values())
    held = [old for sparsifier in earlier for old in sparsifier._settled().values()]
    inherited = {old: layers[id(old.parameter)] for old in held if id(old.parameter) in layers}
    # Choosing can still fail, so it reads the earlier latent weights where they lie.
    for old, new in inherited.items():
        if not (old.is_resting or isinstance(old, CompressedParam)):
            new.latent, new.written, new.mask = old.latent, old.written, old.mask
    first = [updater.first_proposals() for updater in updaters]

    if dropped := [old.name for old in held if old.sparse and old not in inherited]:
        warn(f"this call replaces an earlier one, and no longer holds {', '.join(dropped)}.")
    if method.traits().prunes:
        refusals.warn_of_surprises(method, candidates, list(layers.values()), given)
    for sparsifier in earlier:
        sparsifier._release()
    for old, new in inherited.items():
        old.release()
        new.latent = new.written = None
    for layer in layers.values():
        placement.install(layer, None)  # it may be a deep copy of an accelerated layer
    for updater, proposals in zip(updaters, first, strict=True):
        updater.start(proposals)
