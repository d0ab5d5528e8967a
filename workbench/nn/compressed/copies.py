"""Notices a copy of a compressed layer that is kept as an average of its weights.

An average pairs the values by their place, which comes to mean another entry when the mask moves.
It is told from other copies in that its values change, though it never has a gradient.
"""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from workbench._errors import warn
from workbench._internals.torch import parameter_table

_SAMPLE = 256  # values


class _Watch(NamedTuple):
    sample: Tensor  # as it was copied or loaded
    hook: RemovableHandle | None


_copies = weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[nn.Module]]()
_watched = weakref.WeakKeyDictionary[nn.Module, _Watch]()


def note_copy(layer: nn.Module, twin: nn.Module) -> None:
    _copies.setdefault(layer, weakref.WeakSet()).add(twin)
    _watch(twin)


def note_load(layer: nn.Module) -> None:
    """These values came with their mask. It may still be an average, which is resuming."""
    if watch := _watched.pop(layer, None):
        if watch.hook:
            watch.hook.remove()
        _watch(layer)


def release(layer: nn.Module | None) -> None:
    """It is no average."""
    if layer is not None:
        _watched.pop(layer, None)


def warn_of_averages(layer: nn.Module) -> None:
    """Call it before the mask moves. It warns once for each copy."""
    for twin in list(_copies.get(layer, ())):
        if not (watch := _watched.get(twin)) or (now := _sample(twin)) is None:
            continue
        if not torch.equal(now, watch.sample.to(now.dtype)):
            release(twin)
            warn(
                "the mask of a CompressedLinear is moving, and a copy of it seems to hold an "
                "average of its weights, as in torch's AveragedModel. That average will be wrong, "
                "since each place in `weight` comes to mean another entry. Start it after the last "
                "mask update, or average what to_dense() gives. In a run, trainer.ema follows the "
                "mask. To keep a plain copy up to date, use load_state_dict."
            )


def _watch(twin: nn.Module) -> None:
    if (sample := _sample(twin)) is None:
        return
    weight, own, hook = twin.get_parameter("weight"), weakref.ref(twin), None
    if weight.requires_grad:
        hook = weight.register_post_accumulate_grad_hook(lambda _: release(own()))
    _watched[twin] = _Watch(sample, hook)


def _sample(layer: nn.Module) -> Tensor | None:
    """None if it has no values yet, or if a parametrization makes them."""
    weight = parameter_table(layer).get("weight")
    if weight is None or weight.is_meta:
        return None
    return weight.detach()[:_SAMPLE].cpu().nan_to_num()
