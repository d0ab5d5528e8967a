"""A model's blocks: the units that are sharded together, and recomputed together."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from workbench._errors import InputError


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The members of its outermost Sequentials and ModuleLists that have parameters."""
    listed = isinstance(model, nn.Sequential | nn.ModuleList)
    found = []
    for child in model.children():
        if not listed or isinstance(child, nn.ModuleList | nn.ModuleDict):
            found += blocks_of(child)
        elif next(child.parameters(), None) is not None:
            found.append(child)
    return list(dict.fromkeys(found))


def shard(model: nn.Module, device: torch.device, ranks: int) -> None:
    """Moves the model to the device a block at a time, and only this rank's part of it."""
    from torch.distributed.device_mesh import init_device_mesh  # slow to import
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (ranks,))
    uses = [weight for _, weight in model.named_parameters(remove_duplicate=False)]
    for block in blocks_of(model):
        own = [weight for _, weight in block.named_parameters(remove_duplicate=False)]
        ids = set(map(id, own))
        if sum(id(weight) in ids for weight in uses) == len(own):  # a tied weight goes to the root
            fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh, reshard_after_forward=True)


class Recomputation:
    """Activation checkpointing that leaves no mark on the model outside a training step."""

    def __init__(self, model: nn.Module) -> None:
        self._forwards = {
            block: functools.partial(_recomputed, block, vars(block).get("forward"))
            for block in blocks_of(model)
        }
        if not self._forwards:
            raise InputError(
                "trainer.activation_checkpointing recomputes the members of a Sequential or a "
                f"ModuleList, and {type(model).__name__} has none."
            )

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for block, forward in self._forwards.items():
                if "forward" in (own := vars(block)):
                    stack.callback(own.__setitem__, "forward", own["forward"])
                else:
                    stack.callback(own.pop, "forward")
                own["forward"] = forward
            yield

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        """Running statistics must not count the batch a second time."""
        modules = (module for block in self._forwards for module in block.modules())
        tracking = (own for own in modules if getattr(own, "track_running_stats", False))
        saved = {buffer: buffer.clone() for own in tracking for buffer in own.buffers()}
        yield
        for buffer, values in saved.items():
            buffer.copy_(values)


def _recomputed(block: nn.Module, own: Any, *args: Any, **kwargs: Any) -> Any:
    def forward(*inputs: Any) -> Any:
        # The class is looked up each time, since a layer's changes with its back end.
        return own(*inputs, **kwargs) if own else type(block).forward(block, *inputs, **kwargs)

    return checkpoint(forward, *args, use_reentrant=False)
