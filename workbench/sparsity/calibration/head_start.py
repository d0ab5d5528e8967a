"""Spares calibration the blocks that it has already passed.

Blocks are calibrated in turn, each on the pruned outputs of those before it. Running the model from
its start for each would take time in the square of the depth. So one pass keeps what the block
before its own gave, and the next pass starts from that. The model is still called as a whole, with
stand-ins for the blocks that are passed over.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from workbench._internals.torch import tree_leaves, tree_map_only


class HeadStart:
    """What the last of some blocks gave on each batch, as far as `room` bytes hold it."""

    def __init__(self, blocks: Sequence[nn.Module] = (), room: int = 0) -> None:
        self.blocks, self._room = tuple(blocks), room
        self._outputs: dict[int, Any] = {}

    def __contains__(self, batch: int) -> bool:
        return batch in self._outputs

    def drop(self, batch: int) -> None:
        self._outputs.pop(batch, None)

    @contextlib.contextmanager
    def recording(self, batch: int) -> Iterator[None]:
        outputs: list[Any] = []

        def keep(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            outputs.append(_copied(output))
            return output

        with contextlib.ExitStack() as stack:
            for last in self.blocks[-1:]:
                stack.enter_context(_calling(last, functools.partial(keep, last.forward)))
            yield
        self.drop(batch)
        if len(outputs) == 1 and 0 < _size(outputs) <= self._room - _size(self._outputs):
            self._outputs[batch] = outputs[0]

    @contextlib.contextmanager
    def taken(self, batch: int) -> Iterator[None]:
        """Inside, the last block gives what it gave. The others give NaN, which shows in the result
        if anything but the next block reads them, as a long skip connection does."""
        output = self._outputs[batch]
        poison = tree_map_only(Tensor, _unusable, output)
        with contextlib.ExitStack() as stack:
            for block in self.blocks[:-1]:
                stack.enter_context(_calling(block, lambda *_, **__: poison))
            stack.enter_context(_calling(self.blocks[-1], lambda *_, **__: _copied(output)))
            yield


def _calling(module: nn.Module, forward: Callable[..., Any]) -> Any:
    return mock.patch.object(module, "forward", forward)


def _size(outputs: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor))


def _copied(output: Any) -> Any:
    """The next block may work in place."""
    return tree_map_only(Tensor, torch.clone, output)


def _unusable(tensor: Tensor) -> Tensor:
    return torch.full_like(tensor, math.nan) if tensor.is_floating_point() else tensor.clone()
