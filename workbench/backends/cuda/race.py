"""Times back ends against stock torch, once they have been seen to agree with it."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.backends import rules
from workbench.backends.cuda.loading import attempt
from workbench.backends.cuda.products import Stock, new_kept
from workbench.backends.cuda.tensor_cores import GpuBackend, Products, is_tended, vouch
from workbench.native.gpu import Gpu

Results = dict[str, Tensor]
Work = Callable[[], Results]  # one pass of a layer; its results, by name
_ROUNDS, _REPEATS = 5, 3
# Of the largest result. Rounding to bf16 moves one by 2^-8 of that at most, but cuBLAS may round
# partial sums too.
_TOLERANCE = 2**-6


class Course(NamedTuple):
    work_on: Callable[[Any], Work]  # of a back end, or of its `stock`
    as_read: Callable[[Results], Results] = dict  # leaves out what may differ, and is not timed


def race(
    gpu: Gpu, course: Course, rivals: Sequence[GpuBackend]
) -> tuple[dict[str, float], dict[str, str]]:
    """By name: dense time over each rival's, and why the others were dropped.

    The work runs eagerly, so what a call costs the host counts too, such as cuSPARSELt's plan.
    """
    dense = course.work_on(rivals[0].stock)
    check = functools.partial(_checked_work, course, course.as_read(dense()))
    entries = {rival.name: attempt(functools.partial(check, rival)) for rival in rivals}
    del check  # and dense's results with it
    failures = {name: entry for name, entry in entries.items() if isinstance(entry, str)}
    if not (works := {name: work for name, work in entries.items() if name not in failures}):
        return {}, failures
    times = gpu.interleave([dense, *works.values()], _ROUNDS, _REPEATS)
    stock, *ours = map(statistics.median, times)
    return {name: stock / own for name, own in zip(works, ours, strict=True)}, failures


def _checked_work(course: Course, expected: Results, rival: GpuBackend) -> Work | str:
    work = course.work_on(rival)
    for part, result in course.as_read(work()).items():
        error, scale = (result - expected[part]).abs_().max(), expected[part].abs().max()
        if not error <= _TOLERANCE * scale:  # which a NaN fails too
            return f"its {part} differs from stock torch's"
    return work


class Noise:
    """Operands for a race. A layer's own may be all zero or overflowed, and so prove nothing."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(0)

    def fill(self, empty: Tensor) -> Tensor:
        return empty.normal_(generator=self._generator)

    def with_zeros_of(self, weight: Tensor) -> Tensor:
        return self.fill(torch.empty_like(weight)).masked_fill_(weight == 0, 0)

    def two_of_four(self, weight: Tensor) -> Tensor:
        """A 2:4t weight that is laid out, and must be checked, as `weight` will be in training."""
        rows, columns = (torch.arange(size, device=weight.device) // 2 for size in weight.shape[:2])
        pruned = (rows[:, None] + columns) % 2 == 0
        trial = self.fill(torch.empty_like(weight))
        trial.masked_fill_(pruned.view(*pruned.shape, *[1] * (weight.ndim - 2)), 0)
        if is_tended(weight):
            vouch(trial)
        return trial


def linear_course(x: Tensor, weight: Tensor, rule: str, training: bool) -> Course:
    """The whole of a Linear like this one. Stock torch casts its weight once, and keeps nothing."""
    noise, prunes = Noise(x.device), rule in rules.PRUNING
    trial = noise.fill(torch.empty_like(weight)) if prunes else noise.two_of_four(weight)
    x = noise.fill(torch.empty_like(x))
    dy = noise.fill(x.new_empty(len(x) * training, len(weight)))

    def with_gradients(y: Tensor, dx: Tensor) -> Results:
        return {"output": y, "input gradient": dx, "weight gradient": (dy.T @ x).to(trial.dtype)}

    def stock() -> Results:
        cast = trial.to(x.dtype)
        y = torch.nn.functional.linear(x, cast)
        return with_gradients(y, dy @ cast) if training else {"output": y}

    def on(products: Products) -> Work:
        def work() -> Results:
            kept = new_kept(trial, rule) if training else None
            y = products.forward(x, trial, None, rule, kept)
            if kept is None:
                return {"output": y}
            return with_gradients(y, products.input_gradient(dy, trial, rule, kept))

        return stock if isinstance(products, Stock) and not prunes else work

    return Course(on)
