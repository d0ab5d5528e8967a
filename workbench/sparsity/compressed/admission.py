"""Gives `wb.sparsify`'s compressed layers their patterns, and refuses what they cannot do."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from workbench._errors import InputError, name_of, warn
from workbench._internals.torch import parameter_table
from workbench.nn.compressed import masks
from workbench.nn.compressed.linear import compressed_layers
from workbench.patterns import Pattern, _parse, parse_pattern
from workbench.patterns._protocol import is_adjustable
from workbench.sparsity.compressed.param import CompressedParam
from workbench.sparsity.engine import allotting, shards
from workbench.sparsity.engine.timeline import Timeline
from workbench.sparsity.interface.method import Method, overridden
from workbench.sparsity.selection.candidates import NO_PATTERN, Candidate

_NOTICEABLE = 0.01  # of the weights that a layer stores
_NEEDS = {
    "effective": "computes with a weight of its own making",
    "backward": "changes the backward pass",
    "stays_dense": "trains dense for a while",
}


class Unsaid(str):
    """The default pattern, which a model with compressed layers does not get."""

    __slots__ = ()


def stored_patterns(model: nn.Module) -> list[Pattern]:
    layers = compressed_layers(model)
    for name, layer in layers.items():
        if "weight" not in parameter_table(layer):
            warn(f"{name} is computed from other tensors, so its compressed mask will not move.")
    return [layer.pattern for layer in layers.values()]


def pattern_for(
    stored: Sequence[Pattern], pattern: _parse.Spelling, sparsity: float | None, algorithm: Any
) -> Pattern:
    """stored: those of the model's compressed layers."""
    if stored and isinstance(pattern, Unsaid):
        pattern = stored[0].at(None) if is_adjustable(stored[0]) else stored[0]
    return parse_pattern(pattern, sparsity, algorithm)


def settle_patterns(candidates: Sequence[Candidate], default: Pattern, unsaid: bool) -> None:
    """What the call leaves open, a compressed layer takes from itself. If the call names neither a
    pattern nor a sparsity, dense layers stay dense."""
    for candidate in candidates:
        left_open = unsaid and candidate.pattern is default
        if (module := candidate.compressed) is None:
            if left_open and not candidate.skipped:
                candidate.skipped = NO_PATTERN
        elif left_open:
            candidate.pattern, candidate.own_sparsity = module.pattern, True
        elif is_adjustable(candidate.pattern) and candidate.pattern.sparsity is None:
            candidate.pattern = candidate.pattern.at(module.pattern.sparsity)
            candidate.own_sparsity = True


def check_method(method: Method, allocation: Any, cause: str) -> None:
    traits = method.traits()
    needs = {
        "needs a dense latent weight": method.straight_through,
        "trains dense": not traits.prunes,
        "starts from a dense weight": traits.finds_sparsity or traits.rewinds,
        **{need: hook in overridden(method) for hook, need in _NEEDS.items()},
    }
    if need := next((need for need, applies in needs.items() if applies), None):
        raise InputError(
            f"method {method.name!r} {need}, and {cause}. Use 'static', 'set', 'rigl' or 'srigl', "
            "or dense storage."
        )
    if not (allotting.is_default(allocation) or allocation in ("uniform", "erk")):
        name = allocation if isinstance(allocation, str) else name_of(allocation)
        raise InputError(f"allocation {name!r} ranks dense weights, and {cause}. Use 'erk'.")


def check_call(
    layer: CompressedParam, method: Method, allocation: Any, masks: Any, permute: bool
) -> None:
    has = f"{layer.name} is a CompressedLinear, which has no dense weight"
    check_method(method, allocation, has)
    if permute:
        raise InputError(f"permute=True reorders dense weights, and {has}.")
    if isinstance(masks, Mapping) and layer.name in masks:
        raise InputError(f"{has} to mask. Make it with from_dense(linear, mask=...).")
    if shards.is_sharded(layer.parameter):
        raise InputError(f"{layer.name} is a CompressedLinear, which cannot be sharded. Use DDP.")


def check_start(layer: CompressedParam, method: Method, timeline: Timeline) -> None:
    """The layer must have the mask that the schedule begins with."""
    later = range(timeline.total or 0) if timeline.curve else ()
    eases = timeline.gradual and not is_adjustable(layer.target)
    if eases or timeline.end is not None or not all(map(timeline.share, (0, *later))):
        raise InputError(
            f"under this schedule, method {method.name!r} has a dense phase, and {layer.name} is a "
            "CompressedLinear, which has no dense weight. Use schedule='constant' or 'cosine', "
            "with no warm-up and no dense finish."
        )
    layer.pattern = layer.due = pattern = timeline.pattern(0, layer.target)
    masks.require_storable(pattern)
    shape, room, own = layer.space.shape, len(layer.parameter), layer.module.pattern
    height, width = masks.tile_of(pattern)
    near = abs(masks.room_for(pattern, shape) - room) <= _NOTICEABLE * room + height * width
    if not (near and masks.obeys(layer.positions, pattern, shape)):
        raise InputError(
            f"{layer.name} is a CompressedLinear of '{own}' at sparsity {own.sparsity:.4g}, "
            f"and cannot start from '{pattern}' at {pattern.sparsity:.4g}. Leave out the pattern "
            "and the sparsity, or give the dense layers theirs in `layers`."
        )
