"""The CPU kernels that choose masks from bare scores, each checked before its first use."""

import functools

import torch
from torch import Tensor

from workbench._errors import BackendError
from workbench.native.build import build
from workbench.native.cpu import CpuKernels

# Greedy keeps 7 entries here, worth 52, and the one best mask keeps 8, worth 56.
_TILE = [[9, 9, 0, 0], [9, 0, 8, 0], [0, 9, 7, 6], [0, 0, 5, 1]]
_GREEDY = [[1, 1, 0, 0], [1, 0, 1, 0], [0, 1, 1, 0], [0, 0, 0, 1]]
_BEST = [[1, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 1], [0, 0, 1, 1]]


@functools.cache
def load() -> CpuKernels | str:
    """The kernels, or why there are none."""
    try:
        kernels = CpuKernels(build())
    except BackendError as error:
        return str(error)
    scores = torch.tensor(_TILE, dtype=torch.float32, device="cpu")
    masks = kernels.greedy_mask(scores, True, by_sign=True), kernels.best_mask(scores, 2, 4)
    if [mask.tolist() for mask in masks] != [_GREEDY, _BEST]:
        return "the compiled kernels failed their self-test. Try another compiler in CXX."
    return kernels


def best(scores: Tensor, n: int, m: int) -> Tensor:
    """The best transposable mask. Scores on another device make the trip to the CPU."""
    if not scores.numel():
        return torch.empty_like(scores, dtype=torch.bool)
    if isinstance(kernels := load(), str):
        raise BackendError(f"algorithm='best' needs the CPU kernels, and {kernels}")
    plain = scores.to("cpu", torch.float32, memory_format=torch.contiguous_format).contiguous()
    return kernels.best_mask(plain, n, m).to(scores.device)
