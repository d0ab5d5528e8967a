"""`wb.sparsify`: checks everything first, and only then touches the model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from workbench import backends
from workbench._errors import InputError, require_choice, require_int, require_type, warn
from workbench.patterns import Pattern, parse_pattern
from workbench.sparsity import placement, watch
from workbench.sparsity.driver import Driver
from workbench.sparsity.layer import Layer
from workbench.sparsity.methods import Method, make_method
from workbench.sparsity.schedules import Constant, make_schedule
from workbench.sparsity.selection import Candidate, Globs, LayerSettings, select
from workbench.sparsity.sparsifier import Sparsifier


def sparsify(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    method: str | Method = "magnitude",
    pattern: str | Pattern = "2:4",
    sparsity: float | None = None,
    schedule: str | Mapping[str, Any] | Constant | None = None,
    allocation: str = "uniform",
    total_steps: int | None = None,
    layers: Globs | LayerSettings = None,
    exclude: Globs = None,
    masks: Mapping[str, Tensor] | None = None,
    calibration: Iterable[Any] | None = None,
    loss_fn: Callable[[nn.Module, Any], Tensor] | None = None,
    permute: bool = False,
    example_inputs: Any = None,
    backend: str = "auto",
    seed: int = 0,
) -> Sparsifier:
    """Makes `model` sparse in place, and keeps it so as `optimizer` steps. See docs/library.md.

    `layers` and `exclude` are globs on module or parameter names, and `layers` may map a glob to
    its own pattern. `masks` are the masks to start from. With no optimizer, it prunes once.
    `calibration`, `loss_fn` and `seed` are for methods that look at data or draw at random; none of
    the present ones does. A second call on the same weights replaces the first.
    """
    require_type("model", model, nn.Module, "a torch.nn.Module")
    optimizers = _optimizers(optimizer)
    method = make_method(method)
    require_choice("allocation", allocation, ["uniform"])
    require_int("seed", seed, least=0)
    backends.check_name(backend)
    if permute:
        raise InputError("permute=True: this version has no channel permutation.")
    if total_steps is not None:
        require_int("total_steps", total_steps)
    timeline = make_schedule(schedule)._timeline(total_steps)
    if not optimizers and method._straight_through:
        raise InputError(
            f"method {method.name!r} works in optimizer.step(), so it needs the optimizer. "
            "To prune once, use method='magnitude'."
        )
    if not optimizers and (timeline.start or timeline.end):
        raise InputError("a schedule counts optimizer steps, so it needs the optimizer.")

    candidates = select(model, parse_pattern(pattern, sparsity), layers, exclude)
    chosen = [
        Layer(candidate, backends.resolve(backend, candidate.parameter.device))
        for candidate in candidates
        if not candidate.skipped
    ]
    if not chosen:
        reasons = "; ".join(f"{c.name} ({c.skipped})" for c in candidates[:8])
        raise InputError(f"there is no layer to prune: {reasons or 'the model has no weights'}.")
    given = _checked_masks(masks or {}, chosen, method)
    shares = _share_out(chosen, optimizers)
    drivers = [Driver(share, method, timeline, backend, given) for _, share in shares]
    _start(drivers, candidates)
    return Sparsifier(model, candidates, drivers, [o for o, _ in shares if o is not None])


def _optimizers(given: Any) -> list[Optimizer]:
    optimizers = (
        [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    )
    for optimizer in optimizers:
        require_type("optimizer", optimizer, Optimizer, "a torch optimizer, a list of them or None")
    return optimizers


def _share_out(
    layers: list[Layer], optimizers: list[Optimizer]
) -> list[tuple[Optimizer | None, list[Layer]]]:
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
    if not owners:
        raise InputError(
            "the optimizer holds none of the weights to prune. Build it from this model's "
            "parameters, or pass optimizer=None to prune once."
        )
    used = list(dict.fromkeys(owners.values()))
    return [(o, [x for x in layers if owners.get(x.name, used[0]) is o]) for o in used]


def _checked_masks(
    masks: Mapping[str, Tensor], layers: list[Layer], method: Method
) -> dict[str, Tensor]:
    require_type("masks", masks, Mapping, "a mapping from parameter name to mask")
    if masks and not method._prunes:
        raise InputError(f"method {method.name!r} takes no masks. To hold them, use 'magnitude'.")
    by_name = {layer.name: layer for layer in layers}
    checked = {}
    for name, mask in masks.items():
        require_choice("layer in masks", name, by_name)
        layer, checked[name] = by_name[name], torch.as_tensor(mask) != 0
        shape, expected = tuple(checked[name].shape), tuple(layer.parameter.shape)
        if shape != expected:
            raise InputError(f"masks[{name!r}] has shape {shape}, and the weight {expected}.")
        if not layer.pattern.holds(layer.layout(checked[name])):
            raise InputError(f"masks[{name!r}] does not obey pattern '{layer.pattern}'.")
    return checked


def _start(drivers: list[Driver], candidates: list[Candidate]) -> None:
    """Takes over from any earlier call on these weights, and prunes what is due now."""
    layers = {id(layer.parameter): layer for driver in drivers for layer in driver.layers}
    earlier = watch.holding(layer.parameter for layer in layers.values())
    held = [old for sparsifier in earlier for old in sparsifier._settled().values()]
    inherited = [old for old in held if id(old.parameter) in layers]
    # Choosing can still fail, in a user's score, so it reads the earlier latents where they lie.
    for old in inherited:
        layers[id(old.parameter)].latent, layers[id(old.parameter)].mask = old.latent, old.mask
    first = [(d, x, d.first_mask(x)) for d in drivers for x in d.layers if d.due_sparse(x)]

    if dropped := [old.name for old in held if old.sparse and id(old.parameter) not in layers]:
        warn(f"this call replaces an earlier one, and no longer holds {', '.join(dropped)}.")
    for candidate in candidates:
        if candidate.unfit and drivers[0].method._prunes:
            shape = tuple(candidate.parameter.shape)
            warn(f"{candidate.name}, of shape {shape}, stays dense: {candidate.skipped}.")
    for sparsifier in earlier:
        sparsifier.finalize()
    for layer in layers.values():
        layer.release()
        placement.install(layer, None)  # it may be a deep copy of an accelerated layer
    for driver, layer, mask in first:
        driver.begin(layer, mask)
