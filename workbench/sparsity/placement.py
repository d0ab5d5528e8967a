"""Decides which back end computes each layer's product, and says why."""

from dataclasses import dataclass

from workbench import backends
from workbench.backends import rules
from workbench.backends.cuda import choice
from workbench.nn import _accelerated, _reclass
from workbench.sparsity.layer import Layer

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
    objections = [_reclass.objection(use.module, use.parent) for use in layer.uses]
    reason = objections[0] if all(objections) else backend.objection(weight)
    reason = layer.leak or reason or backend.misfit(layer.pattern)
    if reason is None and backends.on_tensor_cores(requested, weight.device):
        if not layer.legal:
            return Placement(backends.MASKED.name, f"its mask is not {layer.pattern}")
        timed = "timed against dense at first use" if requested == "auto" else None
        return Placement(backend.name, timed)
    if reason is None and requested == "auto":
        reason = backend.why_slower(weight)
        if reason is None and layer.pattern.sparsity < 0.5:
            reason = "dense is faster below 50% sparsity"
        if reason is None:
            return Placement(
                backend.name, f"stock torch below {backend.least_tokens(weight)} tokens"
            )
    return Placement(backends.MASKED.name, reason) if reason else Placement(backend.name)


def observed(layer: Layer, requested: str) -> Placement:
    """`place`, corrected by what a GPU decided once it had seen the layer's input."""
    planned, weight = place(layer, requested), layer.parameter
    if planned.backend in choice.BACKENDS:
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
    for use in layer.uses:
        if requested and on_kernel and not _reclass.objection(use.module, use.parent):
            _accelerated.accelerate(use.module, requested, _rule(layer), layer.backward)
        elif active and layer.backward and _accelerated.takes_backward_rule(use.module, use.parent):
            _accelerated.accelerate(use.module, backends.MASKED.name, _rule(layer), layer.backward)
        else:
            _accelerated.decelerate(use.module)


def without_backward_rule(layer: Layer) -> bool:
    """Whether some module multiplies by this weight in a way that no rule can reach."""
    return not all(_accelerated.takes_backward_rule(use.module, use.parent) for use in layer.uses)
