"""Operands for the self-tests: small integers, whose sums are exact."""

import torch
from torch import Tensor


def integers(most: int, *sizes: tuple[int, ...]) -> list[Tensor]:
    """In fp32 on the CPU, from -most to most, and the same each time."""
    generator = torch.Generator().manual_seed(0)
    empty = [torch.empty(size, dtype=torch.float32, device="cpu") for size in sizes]
    return [own.random_(-most, most + 1, generator=generator) for own in empty]
