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
from workbench._internals.torch import TorchDispatchMode


@contextlib.contextmanager
def paged_weights() -> Iterator[None]:
    """Inside, each new parameter moves to the file."""
    arena, moved = _scratch.Arena(), set[int]()

    def move(module: nn.Module, name: str, weight: Any) -> None:
        fits = _scratch.is_large(weight) and weight.is_cpu and not nn.parameter.is_lazy(weight)
        if fits and weight.data_ptr() not in moved:
            weight.data = arena.copy_of(weight.data)
            moved.add(weight.data_ptr())

    with register_module_parameter_registration_hook(move), Paging():
        yield


class Paging(TorchDispatchMode):
    """Inside, the weights that were used before go back to their file."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], Tensor) and _scratch.is_large(args[0]):
            _scratch.touch(args[0])
        return func(*args, **kwargs or {})
