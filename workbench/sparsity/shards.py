"""Moves between a parameter that `fully_shard` has split and the part that this rank holds.

All of it is the identity on an ordinary parameter.
"""

import sys
from typing import Any

from torch import Tensor


def _dtensors() -> Any:
    """torch's DTensor module if anyone has loaded it: it is slow to import."""
    return sys.modules.get("torch.distributed.tensor")


def is_sharded(tensor: Tensor) -> bool:
    return (module := _dtensors()) is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """This rank's values, sharing their memory."""
    return (tensor._local_tensor if is_sharded(tensor) else tensor).detach()


def gather(part: Tensor, like: Any) -> Tensor:
    """The whole of a tensor that is split as `like` is. Every rank must call this."""
    if not is_sharded(like):
        return part
    split = _dtensors().DTensor.from_local(
        part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )
    return split.full_tensor()


def split(whole: Tensor, like: Any) -> Tensor:
    """This rank's part of a tensor that every rank holds whole."""
    if not is_sharded(like):
        return whole
    distribute = _dtensors().distribute_tensor
    return local(distribute(whole, like.device_mesh, like.placements, src_data_rank=None))
