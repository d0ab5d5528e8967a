import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.functional import linear

import workbench as wb
from tests.oracles import greedy_mask, integers, pruned
from workbench.nn import (
    SemiSparseActivationLinear,
    semi_structured_sparsify,
    swap_linear_with_semi_sparse_linear,
    swap_semi_sparse_linear_with_linear,
)


def sparse_rows(x):
    return pruned(x.reshape(-1, x.shape[-1])).view(x.shape) if x.numel() else x.detach()


@pytest.mark.parametrize("backend", ["cpu", "masked", "auto"])
@pytest.mark.parametrize("shape", [(10,), (0, 10), (1, 10), (7, 10), (2, 3, 10)], ids=str)
def test_the_layer_is_a_stock_one_on_the_pruned_input(backend, shape):
    layer, x = (
        SemiSparseActivationLinear(10, 6, backend=backend),
        torch.randn(shape, requires_grad=True),
    )
    before, dy = sparse_rows(x).requires_grad_(), torch.randn(*shape[:-1], 6)
    results = [
        (y, *torch.autograd.grad(y, [own, *layer.parameters()], dy))
        for y, own in ((layer(x), x), (linear(before, layer.weight, layer.bias), before))
    ]
    torch.testing.assert_close(*results)
    assert results[0][0].is_contiguous()


def test_the_activation_is_what_the_kernel_skips(products):
    layer = SemiSparseActivationLinear(8, 6, backend="cpu")
    layer(torch.randn(12, 8)).sum().backward()
    assert products == [(6, 8), (6, 12)]  # the dense operand: the weight, then dy^T


def test_autocast_and_the_signed_rule():
    layer = SemiSparseActivationLinear(8, 6, algorithm="largest_values_greedy", backend="cpu")
    layer.weight.data, layer.bias.data, x = integers(6, 8), integers(6), integers(5, 8)
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
    assert y.dtype == torch.bfloat16
    assert torch.equal(
        y.float(), linear(x * greedy_mask(x, transposable=True), layer.weight, layer.bias)
    )


def test_swapping_there_and_back():
    model = nn.Sequential(nn.Linear(8, 8))
    weight, x = model[0].weight, torch.randn(4, 8)
    swap_linear_with_semi_sparse_linear(model, {"0": SemiSparseActivationLinear})
    y = model(x)
    swap_semi_sparse_linear_with_linear(model)
    assert type(model[0]) is nn.Linear and model[0].weight is weight
    torch.testing.assert_close(y, model(pruned(x)))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_batch():
    layer, parts = SemiSparseActivationLinear(8, 4), [torch.randn(3, 8), torch.randn(6, 8)]
    with torch.no_grad():
        y = layer(torch.nested.nested_tensor(parts))
    torch.testing.assert_close(torch.cat(y.unbind()), layer(torch.cat(parts)))


def test_a_wrong_width_gets_torchs_own_error():
    with pytest.raises(RuntimeError, match=r"\(3x7 and 8x4\)"):
        SemiSparseActivationLinear(8, 4)(torch.randn(3, 7))


PRODUCTS = {
    "linear": lambda s, w: linear(s, w),
    "linear, by keyword": lambda s, w: linear(input=s, weight=w, bias=w[:, 0]),
    "as the weight": lambda s, w: linear(w, s),
    "@": lambda s, w: s @ w.T,
    "mm": lambda s, w: torch.mm(s, w.T),
    "matmul": lambda s, w: s.matmul(w.T),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_sparsified_tensor_multiplies_on_the_kernel(name, compiled, products):
    def ours(x, w):
        return PRODUCTS[name](semi_structured_sparsify(x, backend="cpu"), w)

    torch.compiler.reset()
    ours = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    x, w = torch.randn(9, 10, requires_grad=True), torch.randn(6, 10, requires_grad=True)
    before = pruned(x).requires_grad_()
    results = [
        (y, *torch.autograd.grad(y.square().sum(), [own, w]))
        for y, own in ((ours(x, w), x), (PRODUCTS[name](before, w), before))
    ]
    torch.testing.assert_close(*results)
    assert type(results[0][0]) is torch.Tensor and len(products) == 2


def test_otherwise_it_is_the_pruned_tensor():
    x = torch.randn(2, 5, 12)
    sparse, wanted = semi_structured_sparsify(x), sparse_rows(x)
    for plain in (sparse.to_dense(), sparse + 0, sparse.clone(), sparse[:]):
        assert type(plain) is torch.Tensor and torch.equal(plain, wanted)
    for twin in (pickle.loads(pickle.dumps(sparse)), copy.deepcopy(sparse)):
        assert torch.equal(twin, wanted)
    assert f"{wanted.abs().max():.4f}" in repr(sparse)
    torch.testing.assert_close(sparse @ x.mT, wanted @ x.mT)
    sparse += 1  # and so no longer 2:4
    torch.testing.assert_close(linear(sparse, x[0]), linear(wanted + 1, x[0]))


def test_both_names_for_the_algorithm():
    x, name = torch.randn(8, 8), "largest_values_greedy"
    for sparse in (semi_structured_sparsify(x, name), semi_structured_sparsify(x, algorithm=name)):
        assert torch.equal(sparse, x * greedy_mask(x, transposable=True))
    assert torch.equal(semi_structured_sparsify(x, algo=""), pruned(x))


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (torch.ones(4, 4).long(), {}, "floating-point"),
        (torch.ones(4, 4), {"algo": "largest"}, "Did you mean"),
        (torch.ones(4, 4), {"algo": "a", "algorithm": "b"}, "contradicts"),
        (torch.ones(4, 4), {"backend": "cutlas"}, "Did you mean 'cutlass'"),
        (torch.ones(4, 4), {"backend": "cutlass"}, "needs CUDA"),
    ],
)
def test_bad_input(x, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        semi_structured_sparsify(x, **options)
