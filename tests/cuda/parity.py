"""Layers of small integers, and what dense torch makes of them in float64 on the CPU."""

import torch
from torch import nn

from tests.oracles import integers, magnitude_mask
from workbench.nn import SemiSparseActivationLinear, SemiSparseLinear


def make_layer(site, cls, shape, dtype=torch.bfloat16, bias=True, **options):
    """The layer (a stock one if `cls` is None), an input, and a gradient for its output."""
    tokens, rows, columns = shape
    layer = nn.Linear(columns, rows, bias)
    for parameter in layer.parameters():
        parameter.data = integers(*parameter.shape, most=2)
    layer.to(site.gpu.device, dtype)
    if cls is not None:
        layer = cls.from_dense(layer, backend=site.backend, **options)
    x, dy = site.put(integers(tokens, columns, most=2), integers(tokens, rows, most=2), dtype=dtype)
    return layer, x, dy.detach()


def outputs(layer, x, dy):
    y = layer(x)
    return [y, *torch.autograd.grad(y, [x, *layer.parameters()], dy)]


def expected(layer, x, dy, weight_mask=None):
    """The output, and the straight-through gradients of the input, the weight and the bias."""
    weight, rows, slopes = (
        t.detach().cpu().double().reshape(-1, t.shape[-1]) for t in (layer.weight, x, dy)
    )
    if isinstance(layer, SemiSparseLinear):
        weight = weight * (magnitude_mask(weight) if weight_mask is None else weight_mask)
    if isinstance(layer, SemiSparseActivationLinear):
        rows = rows * magnitude_mask(rows)
    y, rest = rows @ weight.T, []
    if layer.bias is not None:
        y, rest = y + layer.bias.detach().cpu(), [slopes.sum(0)]
    return [y.view(dy.shape), (slopes @ weight).view(x.shape), slopes.T @ rows, *rest]


def assert_exact(results, wanted):
    torch.testing.assert_close(
        [t.cpu().double() for t in results], wanted, rtol=0, atol=0, equal_nan=True
    )
