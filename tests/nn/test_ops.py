import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import workbench as wb
from tests.oracles import mlp, pruned
from workbench.nn import SemiSparseLinear
from workbench.nn.ops.config import LayerConfig


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("tokens", "bias"), [(1, True), (5, False), (5, True)])
def test_opcheck_of_the_product(tokens, bias, dtype):
    x, weight, b = torch.randn(tokens, 10), pruned(torch.randn(6, 10)), torch.randn(6)
    x, weight, b = (t.to(dtype).requires_grad_() for t in (x, weight, b))
    rest = None, None, None, True, True, *LayerConfig("cpu").args().flat()
    arguments = x, weight, b if bias else None, *rest
    verdicts = torch.library.opcheck(torch.ops.workbench.layer_product, arguments)
    assert set(verdicts.values()) == {"SUCCESS"}


@pytest.mark.parametrize("weight", [torch.randn(6, 10), torch.randn(10, 6).T.half()])
def test_opcheck_of_pruning(weight):
    verdicts = torch.library.opcheck(
        torch.ops.workbench.prune_2to4t, (weight.requires_grad_(), False, "cpu")
    )
    assert set(verdicts.values()) == {"SUCCESS"}


@pytest.fixture
def pair():
    """A model on the kernel, and a stock one with the same weights."""
    ours, stock = mlp(12, 8, 4), mlp(12, 8, 4)
    wb.sparsify(ours, pattern="2:4t", backend="cpu")
    stock.load_state_dict(ours.state_dict())
    return ours, stock


def test_compiled_with_dynamic_shapes(pair, products):
    torch.compiler.reset()
    compiled = torch.compile(pair[0], fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (torch.randn(2, 3, 12), torch.randn(5, 7, 12)):
        torch.testing.assert_close(compiled(x), pair[1](x))
    assert len(products) == 4


def second_derivative(model, x):
    (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), [x, model[0].bias])


def recomputed(model, x):
    return torch.autograd.grad(checkpoint(model, x, use_reentrant=False).sum(), x)


def per_sample_jacobians(model, x):
    return torch.vmap(torch.func.jacrev(model))(x)


def forward_mode(model, x):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x.detach(), torch.ones_like(x))
        return torch.autograd.forward_ad.unpack_dual(model(dual)).tangent


def changed_in_place(model, x):
    return torch.autograd.grad(model(x[None]).relu_().sum(), x)


def inference(model, x):
    with torch.inference_mode():
        return model(x)


def exported(model, x):
    return torch.export.export(model, (x.detach(),)).module()(x.detach())


@pytest.mark.parametrize(
    "use",
    [
        second_derivative,
        recomputed,
        per_sample_jacobians,
        forward_mode,
        changed_in_place,
        inference,
        exported,
    ],
)
def test_what_works_on_a_stock_linear_works_on_ours(pair, use):
    x = torch.randn(5, 12, requires_grad=True)
    torch.testing.assert_close(use(pair[0], x), use(pair[1], x))


def test_a_weight_written_outside_the_mask_is_computed_with(pair):
    layer, x = pair[0][0], torch.randn(5, 12)
    layer.weight.data.normal_()
    torch.testing.assert_close(layer(x), nn.functional.linear(x, layer.weight, layer.bias))


def test_meta_tensors():
    assert SemiSparseLinear(8, 4, device="meta")(torch.empty(3, 8, device="meta")).shape == (3, 4)
