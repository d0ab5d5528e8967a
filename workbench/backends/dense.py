"""What stock torch is good at on this processor."""

import functools

import torch
from torch import Tensor


@functools.cache
def has_fast_dense_product(dtype: torch.dtype) -> bool:
    """Whether the processor multiplies this 16-bit type itself, at twice fp32's rate or more."""
    features = {
        torch.bfloat16: ("_is_avx512_bf16_supported", "_is_amx_tile_supported"),
        torch.float16: ("_is_amx_fp16_supported",),
    }
    return any(getattr(torch.cpu, name, bool)() for name in features.get(dtype, ()))


def dense_weight_gradient(dy: Tensor, x: Tensor) -> Tensor:
    if dy.is_cpu and dy.element_size() == 2 and not has_fast_dense_product(dy.dtype):
        return (dy.T.float() @ x.float()).to(dy.dtype)  # torch's emulated product is far slower
    return dy.T @ x
