"""The CPU's products, layers and steps, by the groups of `--only`."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from workbench import backends
from workbench.backends import onednn
from workbench.benchmarks.case import Case, Shape, Sizes, compare, shape_name
from workbench.benchmarks.dense_rivals import with_onednn
from workbench.benchmarks.layers import layer_case
from workbench.benchmarks.steps import rigl_case, step_case
from workbench.nn import SemiSparseActivationLinear
from workbench.nn.ops.config import LayerConfig
from workbench.nn.ops.layer import sparse_linear
from workbench.patterns import make_mask
from workbench.training.metrics.rivals import speed_limit


def _product(work: str, pattern: str, shape: Shape, tokens: int, packed_once: bool = False) -> Case:
    weight = torch.randn(shape)
    weight *= make_mask(weight.abs(), pattern)
    bias: Tensor | None = torch.randn(shape[0])
    if work == "input gradient":
        weight, bias = weight.T, None
    x = torch.randn(tokens, weight.shape[1])
    dense = functools.partial(nn.functional.linear, x, weight, bias)
    ours = functools.partial(sparse_linear, x, weight, bias, LayerConfig("cpu"))
    if packed_once:
        kernels = backends.load_cpu().kernels
        ours = functools.partial(kernels.product, x, kernels.pack(weight), len(weight), bias)
    work = f"{pattern} {work}, {'packed beforehand' if packed_once else 'with packing'}"
    error = compare(work, [ours()], [dense()])
    case = Case(work, shape_name(shape), tokens, dense, ours, error, limit=speed_limit(0.5))
    return with_onednn(case, lambda: functools.partial(onednn.product, x, weight, bias))


def cases(group: str, sizes: Sizes) -> Iterator[Case]:
    """Made one at a time, so that only one case's tensors are alive."""
    layer = functools.partial(layer_case, backend="cpu", hardware=sizes.hardware)
    if group == "forward":
        yield from (
            _product("forward", "2:4t", shape, sizes.tokens, True) for shape in sizes.shapes
        )
        yield from (_product("forward", "2:4t", shape, sizes.tokens) for shape in sizes.shapes)
    elif group == "products":
        for work, pattern in (
            ("input gradient", "2:4t"),
            ("forward", "2:4"),
            ("input gradient", "2:4"),
        ):
            yield from (_product(work, pattern, shape, sizes.tokens) for shape in sizes.shapes)
    elif group == "layer":
        yield from (layer(shape, sizes.tokens) for shape in sizes.shapes)
    elif group == "activation":
        cls = SemiSparseActivationLinear
        yield from (layer(shape, sizes.tokens, cls=cls) for shape in sizes.shapes)
    elif group == "small":
        yield from (layer(*small) for small in (((16, 16), 1), ((512, 512), 64)))
    elif group == "step":
        for method in ("sr_ste", "magnitude"):
            yield step_case(sizes, "cpu", sizes.hardware, method)
        yield step_case(replace(sizes, width=sizes.width // 2), "cpu", sizes.hardware)
        yield rigl_case(sizes)
