"""What stock torch is good at on this processor."""

import functools

import torch
from torch import Tensor

from workbench._timing import interleave

_TIMED_SIDE, _ROUNDS = 512, 9
_LEAST_BF16_GAIN = 1.25  # in a product, which must also pay for the casts around it


def _has(*features: str) -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in features)


@functools.cache
def has_fast_dense_product(dtype: torch.dtype) -> bool:
    """Whether the processor multiplies this 16-bit type itself."""
    features = {torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"), torch.float16: ("amx_fp16",)}
    return _has(*features.get(dtype, ()))


@functools.cache
def is_amd() -> bool:
    return _has("sse4a")  # which no other maker's processors have


def has_matrix_units(dtype: torch.dtype) -> bool:
    features = {torch.bfloat16: ("amx_bf16",), torch.float16: ("amx_fp16",)}
    return _has(*features.get(dtype, ()))


@functools.cache
def bf16_gain() -> float | None:
    """A dense product's time in fp32 over that in bf16, if the processor has such instructions.

    They are not enough: torch may not use them, and on some processors they gain little.
    """
    if not has_fast_dense_product(torch.bfloat16):
        return None
    wide = torch.ones(_TIMED_SIDE, _TIMED_SIDE, dtype=torch.float32, device="cpu")
    works = [functools.partial(torch.mm, own, own.T) for own in (wide, wide.bfloat16())]
    with torch.autocast("cpu", enabled=False):
        fp32, bf16 = map(min, interleave(works, _ROUNDS))
    return fp32 / bf16


def bf16_is_faster() -> bool:
    return (bf16_gain() or 0) >= _LEAST_BF16_GAIN


def dense_weight_gradient(dy: Tensor, x: Tensor) -> Tensor:
    if dy.is_cpu and dy.element_size() == 2 and not has_fast_dense_product(dy.dtype):
        return (dy.T.float() @ x.float()).to(dy.dtype)  # torch's emulated product is far slower
    return dy.T @ x
