import copy
import pickle

import pytest
import torch
from torch import nn
from torch.sparse._semi_structured_conversions import _sparse_semi_structured_tile

import workbench as wb
from tests.oracles import integers, pruned
from workbench.nn import (
    SemiSparseLinear,
    swap_linear_with_semi_sparse_linear,
    swap_semi_sparse_linear_with_linear,
)

BY_SIGN = "largest_values_greedy"


def pruned_copy(model, prune=pruned):
    reference = copy.deepcopy(model)
    for module in reference.modules():
        if isinstance(module, nn.Linear):
            module.weight.data = prune(module.weight.detach())
    return reference


def outputs_and_gradients(model, x):
    x = x.detach().requires_grad_()
    y = model(x)
    dy = torch.linspace(-2, 2, y.numel()).round().view(y.shape).to(y.dtype)
    return [y, *torch.autograd.grad(y, [x, *model.parameters()], dy)]


def by_torch(weight):
    return _sparse_semi_structured_tile(weight.clone())


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("algorithm", "prune"), [(None, pruned), (BY_SIGN, by_torch)])
def test_a_network_matches_one_pruned_beforehand(algorithm, prune, dtype, compiled, products):
    model = nn.Sequential(
        nn.Linear(128, 256, bias=False), nn.ReLU(), nn.Linear(256, 128, bias=False)
    ).to(dtype)
    for layer in model[::2]:  # no ties within a tile, which torch's routine breaks its own way
        rows, columns = layer.weight.shape
        ranks = torch.rand(rows // 4, columns // 4, 16).argsort().view(rows // 4, -1, 4, 4)
        values = (ranks - 7.25) / 64
        layer.weight.data = values.transpose(1, 2).reshape(rows, columns).to(dtype)
    reference, x = pruned_copy(model, prune), integers(128, 128, most=1).to(dtype)
    config = {"0": SemiSparseLinear, "2": SemiSparseLinear}
    swap_linear_with_semi_sparse_linear(model, config, algorithm=algorithm, backend="cpu")
    torch.compiler.reset()

    ours = outputs_and_gradients(torch.compile(model, fullgraph=True) if compiled else model, x)
    torch.testing.assert_close(ours, outputs_and_gradients(reference, x))
    assert len(products) == 4
    assert not wb.check_mask(model[0].weight) and not wb.check_mask(ours[2])

    swap_semi_sparse_linear_with_linear(model)
    assert [type(module) for module in model] == [nn.Linear, nn.ReLU, nn.Linear]


def test_the_signed_rule_keeps_far_less_of_the_weight():
    dense = nn.Linear(256, 256, bias=False)
    nn.init.normal_(dense.weight)
    kept = [
        SemiSparseLinear.from_dense(dense, algorithm)(torch.eye(256)).square().sum().item()
        / dense.weight.square().sum().item()
        for algorithm in (None, BY_SIGN)
    ]
    assert kept == pytest.approx([0.82, 0.56], abs=0.015)  # as docs/library.md says


@pytest.mark.parametrize("backend", ["auto", "cpu", "masked"])
@pytest.mark.parametrize("features", [(64, 64), (10, 6), (3, 1)])
@pytest.mark.parametrize("leading", [(), (0,), (1,), (7,), (2, 3), (2, 0, 3)])
def test_any_shape(leading, features, backend):
    dense, x = nn.Linear(*features), torch.randn(*leading, features[0])
    layer = SemiSparseLinear.from_dense(dense, backend=backend)
    torch.testing.assert_close(
        outputs_and_gradients(layer, x), outputs_and_gradients(pruned_copy(dense), x)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_gives_a_half_output_and_full_gradients(dtype, products):
    dense, x = nn.Linear(16, 16), integers(5, 16).requires_grad_()
    dense.weight.data, dense.bias.data = integers(16, 16), integers(16)
    results = []
    for layer in (SemiSparseLinear.from_dense(dense, backend="cpu"), pruned_copy(dense)):
        with torch.autocast("cpu", dtype):
            y = layer(x)
        results.append([y, *torch.autograd.grad(y.sum(), [x, *layer.parameters()])])
    assert [t.dtype for t in results[0]] == [dtype, *[torch.float32] * 3]
    torch.testing.assert_close(*results, atol=0, rtol=0)
    assert len(products) == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_other_dtypes(dtype):
    dense, x = nn.Linear(20, 12).to(dtype), torch.randn(9, 20).to(dtype)
    layer = SemiSparseLinear.from_dense(dense, backend="cpu")
    torch.testing.assert_close(
        outputs_and_gradients(layer, x), outputs_and_gradients(pruned_copy(dense), x)
    )


def test_every_way_of_changing_the_weight_is_seen():
    layer, x = SemiSparseLinear(16, 16, backend="cpu"), torch.randn(4, 16)
    optimizer = torch.optim.AdamW(layer.parameters(), lr=0.5, fused=True)
    for change in (
        optimizer.step,
        lambda: layer.weight.data.normal_(),
        lambda: layer.load_state_dict(nn.Linear(16, 16).state_dict()),
    ):
        layer(x).sum().backward()
        change()
        torch.testing.assert_close(layer(x), x @ pruned(layer.weight).T + layer.bias)


def test_from_dense_and_to_dense_share_the_parameters():
    dense = nn.Linear(8, 8)
    layer = SemiSparseLinear.from_dense(dense)
    assert isinstance(layer, nn.Linear) and type(dense) is nn.Linear
    assert not dense._forward_pre_hooks
    for back in (layer.to_dense(), SemiSparseLinear.to_dense(layer), layer.to_dense(layer)):
        assert type(back) is nn.Linear and vars(back).keys() == vars(dense).keys()
        assert back.weight is layer.weight is dense.weight and back.bias is dense.bias


def test_copies_and_pickles():
    layer, x = SemiSparseLinear(8, 8, algorithm=BY_SIGN, backend="cpu"), torch.randn(3, 8)
    layer(x).sum().backward()
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(twin(x), layer(x)) and twin.weight is not layer.weight


def test_a_wrong_input_gets_the_stock_error():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        SemiSparseLinear(8, 8, backend="cpu")(torch.randn(2, 9))
