"""Traces every kind of layer on tensors that claim to be on a GPU. Run by test_fake_tensors.py.

torch's autograd engine will not run for a device that is not there, so the backward formula is
called by hand. test_parity.py compiles both directions together.
"""

import ctypes
import itertools
import sys

import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._subclasses import FakeTensorMode

from workbench.nn import SemiSparseActivationLinear, SemiSparseLinear
from workbench.nn.dispatch.cache import DispatchCache
from workbench.nn.modules.accelerated import accelerate
from workbench.nn.ops.config import LayerConfig

KINDS = (SemiSparseLinear, SemiSparseActivationLinear, "2:4", "2:4t")
HALF = {"device": "cuda", "dtype": torch.bfloat16}


def make(kind, backend):
    if isinstance(kind, str):
        layer = nn.Linear(72, 100, **HALF)
        accelerate(layer, "weight", LayerConfig(backend, kind))
    else:
        layer = kind(72, 100, **HALF)
        layer.backend = backend  # naming it earlier would ask for a real GPU
    return layer


def check(kind, backend, training):
    calls = []

    def keep(graph, inputs):
        calls.extend(str(node.target) for node in graph.graph.nodes)
        return graph.forward if training else make_boxed_func(graph.forward)

    torch.compiler.reset()
    layer, x = make(kind, backend), torch.empty(3, 11, 72, **HALF, requires_grad=True)
    compiler = keep if training else aot_autograd(fw_compiler=keep)
    with torch.set_grad_enabled(training):
        y = torch.compile(layer, fullgraph=True, backend=compiler)(x)
    assert (y.shape, y.device.type, y.dtype) == ((3, 11, 100), "cuda", torch.bfloat16)
    assert calls.count("workbench.tensor_core_linear.default") == 1
    if training and kind is not SemiSparseActivationLinear:
        product = y.grad_fn.next_functions[0][0]
        with torch.no_grad():
            slopes = product.apply(torch.empty(33, 100, **HALF), None)[:3]
        assert [t.shape for t in slopes] == [(33, 72), (100, 72), (100,)]
        assert {(t.device.type, t.dtype) for t in slopes} == {("cuda", torch.bfloat16)}


def check_blocks(backend):
    calls = []

    def keep(graph, inputs):
        calls.extend(node for node in graph.graph.nodes if "layer_product" in str(node.target))
        return graph.forward

    torch.compiler.reset()
    layer = nn.Linear(72, 100, **HALF)
    cache = DispatchCache(layer.weight)
    cache.mask = torch.empty_like(layer.weight, dtype=torch.bool)
    accelerate(layer, "weight", LayerConfig(backend, "block:32x32", cache=cache))
    y = torch.compile(layer, fullgraph=True, backend=keep)(torch.empty(3, 11, 72, **HALF))
    (product,) = calls
    assert y.shape == (3, 11, 100) and product.args[3] is not None  # the mask, to sample by


if __name__ == "__main__":
    for library in sys.argv[1:]:
        ctypes.CDLL(library)
    cases = list(itertools.product(KINDS, ("auto", "cutlass", "cusparselt"), (False, True)))
    with FakeTensorMode():
        for case in cases:
            check(*case)
        for backend in (names := ("auto", "triton")):
            check_blocks(backend)
    print(len(cases) + len(names), "traced")
