"""What torch is doing around a call: tracing it, or casting for it."""

import contextlib
import sys
from typing import Any

import torch
from torch import Tensor, nn

from workbench._internals.torch import dispatch_modes

_PLAIN = Tensor, nn.Parameter


def is_traced(x: Tensor, weight: Tensor | None = None) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or dispatch_modes() > 0:
        return True
    return type(x) not in _PLAIN or (weight is not None and type(weight) not in _PLAIN)


def is_exported() -> bool:
    """Whether the call is being written down as a program that must run without our code."""
    return torch.compiler.is_exporting() or (torch.jit.is_tracing() and _is_for_onnx())


def _is_for_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def computed_in(tensor: Tensor) -> torch.dtype:
    """The dtype in which a stock product would take `tensor`, given autocast."""
    kind, dtype = "cpu" if tensor.is_cpu else tensor.device.type, tensor.dtype
    eligible = kind != "meta" and dtype.is_floating_point and dtype != torch.float64
    return torch.get_autocast_dtype(kind) if eligible and torch.is_autocast_enabled(kind) else dtype


def autocast(tensor: Any) -> Any:
    """As a stock product would take it. None stays None."""
    if tensor is None or (dtype := computed_in(tensor)) == tensor.dtype:
        return tensor
    return tensor.to(dtype)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()
