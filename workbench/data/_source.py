"""What the trainer asks of a data set."""

from collections.abc import Iterator, Mapping
from typing import Literal, Protocol

from torch import Tensor

Batch = tuple[Tensor, Tensor]
Split = Literal["eval", "test"]


class Source(Protocol):
    task: str  # the name of the task that it suits
    sizes: Mapping[str, int]  # passed to a model's constructor, where that takes them

    def training_batch(self, step: int, batch_size: int, seed: int) -> Batch:
        """A pure function of its arguments, so a run has no data position to remember."""

    def batches(self, split: Split, batch_size: int) -> Iterator[Batch]: ...
