"""Stores a tensor of any dtype in one that every version of safetensors has."""

import torch
from torch import Tensor

# By the names that safetensors gives them.
STORED = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_bytes(tensor: Tensor) -> Tensor:
    """A view of shape (*tensor.shape, tensor.itemsize)."""
    return tensor.unsqueeze(-1).view(torch.uint8)


def from_bytes(stored: Tensor, dtype: torch.dtype) -> Tensor:
    tensor = torch.empty(stored.shape[:-1], dtype=dtype, device="cpu")
    as_bytes(tensor).copy_(stored)  # a view would need the file's bytes to be aligned
    return tensor
