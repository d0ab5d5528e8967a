"""Lets the micro-batches of one optimizer step share each packed weight.

A write through `.data` leaves no trace on the host, and looking for one on the device costs about
what packing does. So a weight is packed at every call, except inside `unchanged`.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from workbench._errors import warn
from workbench._internals.torch import version
from workbench.native.gpu import Gpu

Packed = TypeVar("Packed")
_BITS = {2: torch.int16, 4: torch.int32}


@dataclass
class _Storage:
    """The parameters that lie in one storage, and what has been made of them at these versions."""

    parameters: list[Tensor] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    made: dict[Hashable, tuple[Any, Tensor | None]] = field(default_factory=dict)
    audited: bool = False


# Not for one thread only: autograd runs the backward pass in threads of its own.
_open: dict[torch.UntypedStorage, _Storage] = {}
# For a storage, whether it stayed as it was through the first step that used it twice.
_steady = WeakIdKeyDictionary()


@contextlib.contextmanager
def unchanged(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Inside, a parameter under a held mask is packed once for each optimizer step.

    Any write that torch counts is noticed all the same. For a model that writes through `.data` as
    it runs, the first step compares each weight with a copy at every use, which waits for the GPU.
    A weight that fails is never reused. Nothing is reused while a CUDA graph is being captured.
    """
    own: dict[torch.UntypedStorage, _Storage] = {}
    for parameter in parameters:
        # A sharded weight is gathered into other memory, which must be freed after each use.
        plain = type(parameter) is nn.Parameter and parameter.layout == torch.strided
        if plain and not parameter.is_inference():
            storage = parameter.untyped_storage()
            if storage not in _open and _steady.get(storage, True):
                own.setdefault(storage, _Storage()).parameters.append(parameter)

    def end_step(*_: object) -> None:
        """A fused optimizer raises no version."""
        for storage, record in own.items():
            record.made = {}
            if record.audited and storage in _open:
                _steady[storage] = True

    _open.update(own)
    try:
        with register_optimizer_step_post_hook(torch.compiler.disable(end_step)):
            yield
    finally:
        end_step()
        for storage in own:
            _open.pop(storage, None)


def covers(gpu: Gpu, weight: Tensor) -> bool:
    """A graph would replay its products without the packing that came before its capture."""
    return bool(_open) and weight.untyped_storage() in _open and not gpu.capturing()


def once(gpu: Gpu, weight: Tensor, what: Hashable, make: Callable[[], Packed]) -> Packed:
    """What `make` returns, which depends only on `what` and on `weight`: a parameter or a view."""
    if not covers(gpu, weight):
        return make()
    record = _open[storage := weight.untyped_storage()]
    # The parameters' own, since inside an operator a view does not share its base's version.
    if (versions := [version(own) for own in record.parameters]) != record.versions:
        record.versions, record.made = versions, {}
    key = what, weight.storage_offset(), weight.shape, weight.stride(), gpu.stream()
    if key not in record.made:
        record.made[key] = make(), None if storage in _steady else _bits(weight).clone()
        return record.made[key][0]
    made, before = record.made[key]
    if before is not None and not torch.equal(before, _bits(weight)):
        _steady[storage] = False
        _open.pop(storage, None)
        name = "x".join(map(str, weight.shape))
        warn(f"a {name} weight is written through .data as the model runs, so each call packs it.")
        return make()
    record.audited = True
    return made


def _bits(weight: Tensor) -> Tensor:
    """So that a NaN equals itself."""
    return weight.detach().view(_BITS[weight.element_size()])
