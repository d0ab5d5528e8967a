"""Decides which back end computes each layer's product, and says why."""

from dataclasses import dataclass

from workbench import backends
from workbench.backends import rules
from workbench.backends.cuda import choice
from workbench.nn import _accelerated
from workbench.sparsity.layer import Layer
from workbench.sparsity.selection import Candidate, Use

STOCK = "torch"  # the back end of a layer that is not pruned


@dataclass(frozen=True)
class Placement:
    backend: str
    note: str | None = None


def place(layer: Layer, requested: str) -> Placement:
    backend, weight = layer.backend, layer.parameter
    if backend is backends.MASKED:
        note = None if requested == "masked" else f"no kernel could be loaded for {weight.device}"
        return Placement(backend.name, layer.leak or note)
    objections = [_objection(use) for use in layer.uses]
    reason = objections[0] if all(objections) else backend.objection(weight)
    reason = layer.leak or reason or backend.misfit(layer.pattern)
    if reason is None and requested == "auto":
        reason = backend.why_slower(weight, getattr(layer.uses[0].module, "groups", 1))
    if reason is None and backends.on_tensor_cores(requested, weight.device):
        if not layer.legal:
            return Placement(backends.MASKED.name, f"its mask is not {layer.pattern}")
        timed = "timed against dense at first use" if requested == "auto" else None
        return Placement(backend.name, timed)
    if reason is None and requested == "auto":
        if layer.pattern.sparsity < 0.5:
            return Placement(backends.MASKED.name, "dense is faster below 50% sparsity")
        unit = "tokens" if weight.ndim == 2 else "pixels in a batch"
        return Placement(backend.name, f"stock torch below {backend.least_tokens(weight)} {unit}")
    return Placement(backends.MASKED.name, reason) if reason else Placement(backend.name)


def observed(layer: Layer, requested: str) -> Placement:
    """`place`, corrected by what a GPU decided once it had seen the layer's input."""
    planned, weight = place(layer, requested), layer.parameter
    if planned.backend in choice.BACKENDS and (job := layer.link.job) is not None:
        return Placement(job.convolver.name, job.note)
    if planned.backend in choice.BACKENDS and weight.ndim == 2:
        verdict = choice.for_device(weight.device).verdict(requested, weight, _rule(layer))
        if verdict is not None:
            return Placement(verdict.products.name, verdict.note)
    return planned


def follow(layer: Layer, requested: str, active: bool = True) -> None:
    """Catches up with a `model.to(...)`, after which `auto` may mean another back end."""
    layer.follow_parameter()
    if layer.backend_device != layer.parameter.device and active and requested == "auto":
        layer.backend = backends.resolve(requested, layer.parameter.device)
        layer.backend_device = layer.parameter.device
        install(layer, requested)


def _rule(layer: Layer) -> str:
    return rules.held(layer.pattern) or rules.HELD


def keep_up(layer: Layer, requested: str) -> None:
    """Does `install` if anything that it depends on has changed."""
    grounds = layer.sparse, layer.pattern, layer.legal, layer.leak
    if layer.backward is not None or grounds != layer.placed_for:
        install(layer, requested)
        layer.placed_for = None if layer.backward else grounds


def install(layer: Layer, requested: str | None) -> None:
    """Puts the layer's modules on the kernel if it is to run there now, and else on stock torch."""
    active = requested is not None and layer.sparse
    on_kernel = requested and active and place(layer, requested).backend != backends.MASKED.name
    slicing = None if requested is None else layer.slicing
    for use in layer.uses:
        ruled = active and _accelerated.takes_backward_rule(use.module, use.parent)
        backward, fits = layer.backward if ruled else None, not _objection(use)
        backend = requested if requested and on_kernel and fits else backends.MASKED.name
        if backward or (fits and (on_kernel or slicing)):
            _accelerated.accelerate(
                use.module, backend, _rule(layer), backward, slicing, layer.link
            )
        else:
            _accelerated.decelerate(use.module)


def install_unpruned(candidate: Candidate, active: bool) -> None:
    """A dense layer keeps to the model's memory budget too."""
    for use in candidate.uses if candidate.slicing else ():
        if not active:
            _accelerated.decelerate(use.module)
        elif not _objection(use):
            settings = backends.MASKED.name, rules.HELD, None, candidate.slicing, candidate.link
            _accelerated.accelerate(use.module, *settings)


def plan(candidate: Candidate) -> str | None:
    if candidate.slicing is None:
        return None
    objections = [_objection(use) for use in candidate.uses]
    return f"not sliced: {objections[0]}" if all(objections) else candidate.link.describe_plan()


def _objection(use: Use) -> str | None:
    return _accelerated.objection(use.module, use.parent)


def without_backward_rule(layer: Layer) -> bool:
    """Whether some module multiplies by this weight in a way that no rule can reach."""
    return not all(_accelerated.takes_backward_rule(use.module, use.parent) for use in layer.uses)
