"""MVUE, 2:4 activations and weights packed once, on tensor cores."""

import copy

import pytest
import torch
from torch import nn

import workbench as wb
from tests.nn.convolutions import as_integers
from tests.oracles import integers
from workbench import backends
from workbench.backends.mvue import draws_for, estimate_rows
from workbench.nn._relu2 import expect_sparse_input, squared_relu

F16, B16 = torch.float16, torch.bfloat16


@pytest.mark.parametrize("dtype", [F16, B16], ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (8, 16), (37, 101), (1030, 24)], ids=str)
def test_the_estimate_is_torchs_bit_for_bit(site, shape, dtype):
    dy, draws = torch.randn(shape).to(dtype), torch.rand(-(-shape[0] // 4), shape[1])
    device = site.gpu.device
    ours = backends.resolve(site.backend, device).estimate(dy.to(device), draws.to(device))
    assert torch.equal(ours.cpu(), estimate_rows(dy, draws))


@pytest.mark.parametrize(
    ("make", "shape"),
    [(lambda: nn.Linear(24, 12), (22, 24)), (lambda: nn.Conv2d(12, 8, 2, groups=2), (2, 12, 4, 5))],
)
def test_the_estimated_weight_gradient_is_a_sparse_product(site, make, shape):
    layer = as_integers(make(), most=1).to(site.gpu.device, F16)
    stock, optimizer = copy.deepcopy(layer).float(), torch.optim.SGD(layer.parameters())
    method = wb.methods.STE(mvue=True)
    sparsifier = wb.sparsify(layer, optimizer, method, "2:4t", backend=site.backend)
    x = integers(*shape, most=1).to(site.gpu.device, F16)
    y = layer(x)
    dy, seed = integers(*y.shape, most=1).to(y), sparsifier._layers["weight"].backward.seed
    site.products.clear()
    y.backward(dy)
    assert len(site.products) == getattr(layer, "groups", 1)
    rows = dy.movedim(1, -1).flatten(0, -2)
    estimate = estimate_rows(rows, draws_for(rows, seed)).view(dy.movedim(1, -1).shape)
    stock(x.float()).backward(estimate.movedim(-1, 1).float())
    assert torch.equal(layer.weight.grad.float(), stock.weight.grad)


@pytest.mark.filterwarnings("ignore:not using back end")  # the activation chooses by `auto`
def test_a_2_of_4_activation_is_the_sparse_operand(site):
    layer = as_integers(nn.Linear(32, 16), most=1).to(site.gpu.device, F16)
    stock, x = copy.deepcopy(layer).float(), integers(24, 32, most=2).to(layer.weight)
    expect_sparse_input(layer)
    sparsifier = wb.sparsify(layer, method="dense", backend=site.backend)
    hidden = squared_relu(x, keep_2_of_4=True)
    site.products.clear()
    assert torch.equal(layer(hidden).float(), stock(hidden.float())) and len(site.products) == 1
    assert "2:4 input is the sparse operand" in sparsifier.report()["weight"].note


@pytest.mark.parametrize(
    ("make", "shape"), [(lambda: nn.Linear(40, 24), (40,)), (lambda: nn.Conv1d(8, 8, 3), (8, 9))]
)
def test_a_packed_file_is_served(site, make, shape, monkeypatch):
    stock = wb.sparsify(as_integers(make(), most=1).half(), backend="masked").finalize()
    wb.save_packed(stock, "model.safetensors")
    ours = wb.load_packed("model.safetensors", make().to(site.gpu.device, F16), site.backend)
    backend, packings = backends.resolve(site.backend, site.gpu.device), []
    pack = backend.packed_once
    monkeypatch.setattr(backend, "packed_once", lambda weight: packings.append(1) or pack(weight))
    site.products.clear()
    for batch in (1, 9):
        x = integers(batch, *shape, most=1)
        assert torch.equal(ours(x.to(ours.weight)).cpu().float(), stock.float()(x))
    assert (len(packings), len(site.products)) == (1, 2)


@pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")
@pytest.mark.parametrize(
    ("make", "shape"),
    [(lambda: nn.Linear(32, 16), (64, 32)), (lambda: nn.Conv1d(16, 16, 3), (2, 16, 9))],
)
def test_a_resumed_run_keeps_what_auto_chose(pretend, make, shape):
    state = None
    for times in ([3, 2], [2, 3]):
        gpu, layer = pretend("sm_100", compiler=False), make().to(B16)
        sparsifier, gpu.times = wb.sparsify(layer, pattern="2:4t"), lambda works, t=times: t
        if state is not None:
            sparsifier.load_state_dict(state)
        layer(torch.randn(shape, dtype=B16))
        assert (sparsifier.report()["weight"].backend, gpu.timings) == ("cusparselt", state is None)
        torch.save(sparsifier.state_dict(), "state.pt")
        state = torch.load("state.pt", weights_only=True)
