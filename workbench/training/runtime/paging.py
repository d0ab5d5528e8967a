"""Builds a model of which only one weight at a time is in memory, for `fully_shard` to split.

On the meta device a constructor's own initialisation would be lost without a word: torch's
`trunc_normal_` and `orthogonal_` do nothing there. So each weight is real, and lies in a temporary
file. The model then starts from the very values that one process would give it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from workbench import _scratch
from workbench._internals.torch import TorchDispatchMode, has_its_memory_alone


@contextlib.contextmanager
def paged_weights() -> Iterator[None]:
    """Inside, each new parameter moves to the file, once no other tensor can write to it."""
    arena, moved, waiting = _scratch.Arena(), set[int](), set[Tensor]()

    def move() -> None:
        for weight in [own for own in waiting if has_its_memory_alone(own)]:
            waiting.remove(weight)
            if weight.data_ptr() not in moved:
                weight.data = arena.copy_of(weight.data)
                moved.add(weight.data_ptr())

    def notice(module: nn.Module, name: str, weight: Tensor) -> None:
        if _scratch.is_large(weight) and weight.is_cpu:
            waiting.add(weight)
        move()

    with register_module_parameter_registration_hook(notice), Paging():
        yield
        move()


class Paging(TorchDispatchMode):
    """Inside, the weights that were used before go back to their file."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], Tensor) and _scratch.is_large(args[0]):
            _scratch.touch(args[0])
        return func(*args, **kwargs or {})
