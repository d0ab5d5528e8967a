"""Tracing with tensors that claim to be on a GPU. No kernel runs, and none is loaded."""

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses import FakeTensorMode

from workbench.nn import SemiSparseActivationLinear, SemiSparseLinear
from workbench.nn._accelerated import accelerate


def on_fake_gpu(kind, backend, dtype):
    if kind in ("2:4", "2:4t"):
        layer = nn.Linear(72, 100, device="cuda", dtype=dtype)
        accelerate(layer, backend, kind)
    else:
        layer = kind(72, 100, device="cuda", dtype=dtype)
        layer.backend = backend  # naming it earlier would ask for a real GPU
    return layer


@pytest.mark.parametrize("backend", ["auto", "cutlass", "cusparselt"])
@pytest.mark.parametrize("kind", [SemiSparseLinear, SemiSparseActivationLinear, "2:4", "2:4t"])
def test_one_graph_each_way(kind, backend):
    torch.compiler.reset()
    graphs = []

    def keep(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

    with FakeTensorMode():
        layer = on_fake_gpu(kind, backend, torch.bfloat16)
        x = torch.empty(3, 11, 72, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        compiled = torch.compile(layer, fullgraph=True, backend=aot_autograd(fw_compiler=keep))
        y = compiled(x)
        slopes = torch.autograd.grad(y, [x, *layer.parameters()], torch.empty_like(y))
    assert (y.shape, y.device.type, y.dtype) == ((3, 11, 100), "cuda", torch.bfloat16)
    assert [t.shape for t in slopes] == [(3, 11, 72), (100, 72), (100,)]
    forward, backward = graphs
    assert forward.count("workbench.tensor_core_linear.default") == 1
    assert backward.count("workbench.tensor_core_input_gradient.default") == 1
