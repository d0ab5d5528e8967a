"""What torch is doing around a call: tracing it, transforming it, or casting for it."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn


def is_transformed() -> bool:
    """Neither torch.func's transforms nor forward mode can differentiate a custom operator."""
    forward_mode = torch.autograd.forward_ad._current_level >= 0
    return forward_mode or torch._C._are_functorch_transforms_active()


def is_traced(*tensors: Tensor) -> bool:
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
        or any(type(t) not in (Tensor, nn.Parameter) for t in tensors)
    )


def computed_in(tensor: Tensor) -> torch.dtype:
    """The dtype in which a stock product would take `tensor`, given autocast."""
    kind, dtype = "cpu" if tensor.is_cpu else tensor.device.type, tensor.dtype
    eligible = kind != "meta" and dtype.is_floating_point and dtype != torch.float64
    return torch.get_autocast_dtype(kind) if eligible and torch.is_autocast_enabled(kind) else dtype


def autocast(tensor: Tensor) -> Tensor:
    return tensor if (dtype := computed_in(tensor)) == tensor.dtype else tensor.to(dtype)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()
