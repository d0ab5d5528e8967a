"""The processes that share a run under torchrun. For one process, all of it is the identity."""

import atexit
import functools
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from workbench._errors import WorkbenchError

Value = TypeVar("Value")


@dataclass(frozen=True)
class Ranks:
    """Every rank must make the same calls in the same order. None of them waits for a GPU."""

    rank: int = 0
    count: int = 1
    _hosts: Any = None  # a gloo group

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value."""
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value, self._hosts)
        return values

    def from_leader(self, work: Callable[[], Value]) -> Value:
        """Rank 0 does the work, and all get its result or its refusal."""
        if self.count == 1:
            return work()
        outcome: Any = None
        try:
            outcome = work() if self.leads else None
        except WorkbenchError as error:
            outcome = error
        if isinstance(outcome := self.gather(outcome)[0], WorkbenchError):
            raise outcome
        return outcome

    def largest(self, number: int) -> int:
        if self.count == 1:
            return number
        numbers = torch.tensor(number)
        distributed.all_reduce(numbers, distributed.ReduceOp.MAX, self._hosts)
        return int(numbers)

    def wait(self) -> None:
        self.largest(0)

    def copy_leaders(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.count > 1 else ():
            own = tensor.detach().cpu().contiguous()
            distributed.broadcast(own, 0, self._hosts)
            tensor.detach().copy_(own)

    def own_device(self, device: str) -> str:
        """Each rank of a machine takes the GPU of its own number."""
        if self.count > 1 and device in ("auto", "cuda") and torch.cuda.is_available():
            return f"cuda:{os.environ.get('LOCAL_RANK', self.rank)}"
        return device


ALONE = Ranks()


def join() -> Ranks:
    """Sets up the process group that torchrun describes, unless the caller has done so."""
    if not distributed.is_available():
        return ALONE
    if not distributed.is_initialized():
        if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
            return ALONE
        distributed.init_process_group(
            "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        )
        atexit.register(_leave)
    return _of(distributed.group.WORLD) if distributed.get_world_size() > 1 else ALONE


@functools.lru_cache(maxsize=1)
def _of(world: Any) -> Ranks:
    return Ranks(world.rank(), world.size(), distributed.new_group(backend="gloo"))


def _leave() -> None:
    _of.cache_clear()
    if distributed.is_initialized():
        distributed.destroy_process_group()
