"""One piece of work to time, and the check of our result against stock torch that comes first."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from workbench._errors import BackendError
from workbench.training.metrics.rivals import Rival, stock_rival
from workbench.training.runtime.hardware import Hardware

Work = Callable[[], object]
Shape = tuple[int, int]
CPU = Hardware(torch.device("cpu"), "fp32")
_ON_A_GPU = stock_rival("bf16", on_cpu=False)


@dataclass(frozen=True)
class Sizes:
    tokens: int = 2048
    shapes: tuple[Shape, ...] = ((3072, 768), (768, 3072), (1024, 1024))
    width: int = 512
    depth: int = 4
    context: int = 128
    served: int = 4096  # the side of the weight that is loaded packed
    update_every: int = 100  # RigL's interval, as in its paper
    precision: str = "fp32"  # on a CPU. In bf16 the weights stay fp32, under autocast

    @property
    def hardware(self) -> Hardware:
        return Hardware(CPU.device, self.precision)


@dataclass(frozen=True)
class Case:
    work: str
    shape: str
    tokens: int
    dense: Work  # on stock torch
    ours: Work
    error: float | None  # the largest difference from stock torch, relative to the largest value
    repeats: int = 1  # how many times one call does the work
    stock: Rival = _ON_A_GPU  # what `dense` is
    rivals: dict[Rival, Work] = field(default_factory=dict)  # the fastest in each precision counts
    limit: float | None = None  # the most that the pattern allows
    peers: dict[str, Work] = field(default_factory=dict)
    rounds: int = 0  # if set, the work differs from round to round, and the total times count
    h100_target: float | None = None  # the speed-up that it should show on that GPU


class Unmeasured(NamedTuple):
    work: str
    reason: str


def compare(
    work: str, ours: list[Tensor], expected: list[Tensor], bf16_model: bool = False
) -> float:
    # Sums in two orders may round to neighbouring bf16 numbers. Through a model, that adds up.
    limit = 2**-5 if bf16_model else max(torch.finfo(ours[0].dtype).eps, 1e-4)
    pairs = [(a.float(), b.float()) for a, b in zip(ours, expected, strict=True)]
    errors = torch.stack([(a - b).abs().max() / b.abs().max().clamp(1e-30) for a, b in pairs])
    error = errors.max().item()
    if not error < limit:
        raise BackendError(f"{work}: our result differs from stock torch's by {error:.1e}.")
    return error


def repeated(work: Work, count: int) -> Work:
    def repeat() -> None:
        for _ in range(count):
            work()

    return repeat


def shape_name(shape: Shape) -> str:
    return f"{shape[0]}x{shape[1]}"
