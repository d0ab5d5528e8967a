"""Moves between a parameter that `fully_shard` has split and the part that this rank holds.

In a single process, all of it is the identity.
"""

import contextlib
import contextvars
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, distributed, nn

from workbench._internals.torch import local_shard

_destination = contextvars.ContextVar[str | None]("destination", default=None)


def _dtensors() -> Any:
    """torch's DTensor module if anyone has loaded it: it is slow to import."""
    return sys.modules.get("torch.distributed.tensor")


def is_sharded(tensor: Tensor) -> bool:
    if type(tensor) in (Tensor, nn.Parameter):  # asked many times in each step
        return False
    return (module := _dtensors()) is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """This rank's values, sharing their memory."""
    return (local_shard(tensor) if is_sharded(tensor) else tensor).detach()


def gather(part: Tensor, like: Any) -> Tensor:
    """The whole of a tensor that is split as `like` is. Every rank must call this."""
    if is_sharded(like):
        part = (
            _dtensors()
            .DTensor.from_local(
                part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
            )
            .full_tensor()
        )
    return part.to(destination) if (destination := _destination.get()) else part


def whole(tensor: Tensor) -> Tensor:
    return gather(local(tensor), tensor)


@contextlib.contextmanager
def gathering_on_host(wanted: bool = True) -> Iterator[None]:
    """For a copy of every layer of a model, which its device may have no room for. A rank on
    which they are not `wanted` takes part, and gets tensors with no values."""
    token = _destination.set("cpu" if wanted else "meta")
    try:
        yield
    finally:
        _destination.reset(token)


def split(whole: Tensor, like: Any) -> Tensor:
    """This rank's part of a tensor that every rank holds whole."""
    return local(distributed_like(whole, like)) if is_sharded(like) else whole


def distributed_like(whole: Tensor, like: Any) -> Tensor:
    """The same, as a sharded tensor."""
    distribute = _dtensors().distribute_tensor
    return distribute(whole, like.device_mesh, like.placements, src_data_rank=None)


def averaged(gradient: Tensor, like: Any) -> Tensor:
    """The mean over the ranks of a gradient that was taken aside before DDP could reduce it."""
    if distributed.is_available() and distributed.is_initialized() and not is_sharded(like):
        gradient = gradient.contiguous()
        distributed.all_reduce(gradient)
        gradient /= distributed.get_world_size()
    return gradient
