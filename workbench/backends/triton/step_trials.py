"""The self-test of the step kernels: each of them, in each form, against plain torch on the CPU."""

from collections.abc import Iterator

import torch
from torch import Tensor

from workbench._errors import BackendError
from workbench.backends.masked import MASKED, MaskedBackend, Pruning
from workbench.patterns import NM

_PATTERNS = NM(2, 4), NM(2, 4, transposable=True), NM(3, 6)


def require_plain_results(backend: MaskedBackend, device: torch.device, dtype: torch.dtype) -> None:
    """Small integers, so that ties abound and every sum is exact."""
    generator = torch.Generator().manual_seed(0)
    weight, grad = torch.randint(-9, 10, (2, 46, 80), generator=generator, device="cpu")
    for pattern in _PATTERNS:
        ours = results(backend, weight.to(device, dtype), grad.to(device, dtype), pattern)
        plain = results(MASKED, weight.to(dtype), grad.to(dtype), pattern)
        for (part, result), (_, expected) in zip(ours, plain, strict=True):
            if not torch.equal(result.cpu(), expected):
                raise BackendError(f"it failed its self-test ({part}, {pattern}, {dtype}).")


def results(
    backend: MaskedBackend, weight: Tensor, grad: Tensor, pattern: NM
) -> Iterator[tuple[str, Tensor]]:
    """Takes the weight through two steps, one in place and one in the latent weight's memory.
    Each result is valid until the next is asked for."""
    first = torch.empty_like(weight, dtype=torch.bool)
    yield "the signed mask", first.copy_(backend.choose(weight, pattern, by_sign=True))
    yield "the mask", backend.choose(weight, pattern)
    mask, history = torch.empty_like(first), first.view(torch.uint8) * 3
    latent = torch.empty_like(weight)
    for traded in (False, True):
        dense, copy = (latent, None) if traded else (weight, latent)
        backend.prune_([Pruning(dense, mask, weight, copy, history)], pattern)
        yield from (("pruning", tensor) for tensor in (weight, latent, mask, history))
        weight[..., ::3, ::5] = 7  # as a user might
        backend.restore_(weight, latent, mask, grad, 0.3, traded)
        yield from (("restoring", tensor) for tensor in (weight, latent, grad))
        backend.apply_mask_(dense, first, copy, weight)
        yield from (("masking", tensor) for tensor in (weight, latent))
        soft = torch.empty_like(latent).copy_(backend.soft_threshold(latent, mask, pattern, 1.7))
        yield "the soft threshold", soft
        weight.copy_(soft)[..., ::2, ::7] = -5
        backend.restore_written_(weight, latent, soft, traded)
        yield from (("restoring a soft weight", tensor) for tensor in (weight, latent))
        backend.apply_mask_(weight.copy_(latent), mask)
        masks = mask, first, history
        totals, *counts = backend.mask_counts(weight, latent if traded else None, masks, pattern.m)
        yield "the statistics", torch.tensor(totals, device="cpu")
        yield from (("the statistics", tensor) for tensor in counts)
        backend.restore_(weight, latent, mask, in_latent=traded)
        yield from (("restoring with no decay", tensor) for tensor in (weight, latent))
