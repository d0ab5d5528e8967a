"""`permute=True`: reorders the channels just before the first masks are chosen."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from workbench._errors import InputError, say, warn
from workbench.patterns import NM
from workbench.sparsity import methods
from workbench.sparsity.engine import watch
from workbench.sparsity.engine.sparse_param import SparseParam
from workbench.sparsity.selection import registry
from workbench.surgery.edits import Edits
from workbench.surgery.graph import first_trace
from workbench.surgery.permute import Target, permute_channels, reorder
from workbench.surgery.reindex import check_optimizers


def check(
    layers: Sequence[SparseParam],
    method: methods.Method,
    optimizers: Sequence[Optimizer],
    masks: bool,
) -> None:
    context = layers[0].context
    if context.calibration.example_inputs is None:
        raise InputError("permute=True follows the model's dataflow, so it needs example_inputs.")
    if not any(isinstance(layer.target, NM) for layer in layers):
        raise InputError(f"permute=True serves N:M patterns, and not '{layers[0].target}'.")
    if masks:
        raise InputError("permute=True would move the weights from under the masks given.")
    if is_deferred(layers):
        if method.traits().rewinds:
            raise InputError(f"permute=True: method {method.name!r} would rewind to the old order.")
        check_optimizers(optimizers)
        first_trace(context.calibration.model, context.calibration.example_inputs)


def is_deferred(layers: Sequence[SparseParam]) -> bool:
    """Whether the model trains dense first, which would make an order chosen now worthless."""
    return not layers[0].context.timeline.share(0)


def permute(layers: Sequence[SparseParam], optimizers: Sequence[Optimizer], edits: Edits) -> None:
    context = layers[0].context
    data, holders = context.calibration, watch.holding(context.model.parameters())
    held = {old.parameter: old for holder in holders for old in holder._settled().values()}
    targets = [_target(x, held.get(x.parameter, x)) for x in layers if isinstance(x.target, NM)]
    done = permute_channels(
        data.model, data.example_inputs, targets, optimizers, context.seed, edits
    )
    for parameter in held.keys() & done.changes.keys():
        old = held[parameter]
        for tensor in (old.ready_mask(), old.latent, old.written):
            reorder(tensor, done.changes[parameter], edits)
    reasons = [f"{x.name} ({done.fixed[x.parameter]})" for x in layers if x.parameter in done.fixed]
    if len(reasons) == len(targets):
        warn(f"permute=True can reorder the inputs of no layer: {'; '.join(reasons[:8])}.")
    elif reasons:
        more = f"; and {len(reasons) - 3} more" * (len(reasons) > 3)
        say(f"permute: these keep the order of their inputs: {'; '.join(reasons[:3])}{more}.")


def defer(layers: Sequence[SparseParam], optimizers: Sequence[Optimizer]) -> list[RemovableHandle]:
    """Permutes as the last dense step begins, on whichever optimizer steps first."""
    # Weakly, as the layers hold them: the model keeps these hooks alive.
    references = [weakref.ref(optimizer) for optimizer in optimizers]
    permuted: list[int] = []

    def before(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        step = max(layer.step for layer in layers)
        if permuted or any(layer.history.begun for layer in layers):
            return
        timeline = layers[0].context.timeline
        if timeline.share(step + 1) and not timeline.share(step):
            with Edits() as edits:
                permute(layers, [own for ref in references if (own := ref())], edits)
                edits.commit()
            permuted.append(step)

    return [own.register_step_pre_hook(torch.compiler.disable(before)) for own in optimizers]


def _target(layer: SparseParam, holder: SparseParam) -> Target:
    """`holder` has the latent weight: it is an earlier call's layer, if there is one."""
    pattern = layer.target
    assert isinstance(pattern, NM)

    def kept(magnitudes: Tensor) -> float:
        stack = layer.layout(magnitudes)
        return float((stack * layer.backend.choose(stack, pattern)).sum(dtype=torch.float64))

    magnitudes = holder.dense().float().abs().nan_to_num(0, 0)
    inputs_dim = registry.reduction_axis(layer.layout)
    return Target(layer.parameter, magnitudes, pattern.n, pattern.m, layer.layout, inputs_dim, kept)
