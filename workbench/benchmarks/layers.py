"""One layer's forward + backward."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from workbench.benchmarks.case import Case, Shape, compare, shape_name
from workbench.benchmarks.dense_rivals import with_rivals
from workbench.nn import SemiSparseLinear
from workbench.nn.modules.semi_sparse import RunTimeSparse
from workbench.training.metrics.rivals import speed_limit
from workbench.training.runtime.hardware import PRECISIONS, Hardware


def both_ways(layer: nn.Module, x: Tensor, dy: Tensor) -> list[Tensor]:
    """The output, and the gradients as training gets them."""
    leaves: list[Any] = [x, *layer.parameters()]
    for leaf in leaves:
        leaf.grad = None
    with torch.autocast(x.device.type, torch.bfloat16, enabled=x.dtype != leaves[1].dtype):
        y = layer(x)
    y.backward(dy)
    return [y.detach(), *(leaf.grad for leaf in leaves)]


def layer_work(layer: nn.Module, x: Tensor, dy: Tensor, precision: str) -> Any:
    x, dy = (tensor.detach().to(PRECISIONS[precision]) for tensor in (x, dy))
    return functools.partial(both_ways, layer, x.requires_grad_(), dy)


def random_linear(
    shape: Shape, tokens: int, hardware: Hardware
) -> tuple[nn.Linear, Tensor, Tensor]:
    """With an input and an output gradient. Only on a CPU do its weights stay fp32."""
    dtype = PRECISIONS[hardware.precision] if hardware.runs_ahead else torch.float32
    layer = nn.Linear(shape[1], shape[0], device=hardware.device, dtype=dtype)
    x, dy = (torch.randn(tokens, size, device=hardware.device, dtype=dtype) for size in shape[::-1])
    return layer, x.requires_grad_(), dy


def layer_case(
    shape: Shape,
    tokens: int,
    backend: str,
    hardware: Hardware,
    cls: type[RunTimeSparse] = SemiSparseLinear,
) -> Case:
    dense, x, dy = random_linear(shape, tokens, hardware)

    def work_of(layer: nn.Module, precision: str = hardware.precision) -> Any:
        return layer_work(layer, x, dy, precision)

    ours, masked = (work_of(cls.from_dense(dense, backend=name)) for name in (backend, "masked"))
    work = f"{cls.__name__} forward + backward"
    error, limit = compare(work, ours(), masked()), speed_limit(0.5, whole_gradient=True)
    case = Case(work, shape_name(shape), tokens, work_of(dense), ours, error, limit=limit)
    return with_rivals(case, hardware, dense, work_of)
