"""The products in bf16: on this processor's own kernels, and on emulated dot products."""

import copy
import math
import os

import pytest
import torch
from torch import nn

import workbench as wb
from tests.oracles import integers
from workbench import backends
from workbench.backends.cpu import CpuBackend
from workbench.native import build
from workbench.native.cpu import CpuKernels

MASKS = {
    "2:4t": {"pattern": "2:4t"},
    "2:4": {"pattern": "2:4"},
    "SR-STE": {"pattern": "2:4t", "method": "sr_ste"},
    "lists": {"pattern": "unstructured", "sparsity": 0.9},
    "blocks": {"pattern": "block:4x4", "sparsity": 0.8},
}
LAYERS = {
    "linear": (lambda: nn.Linear(301, 77), (411, 301)),
    "convolution": (lambda: nn.Conv2d(22, 14, 3, (2, 1), 1, groups=2), (5, 22, 13, 15)),
    "transposed": (lambda: nn.ConvTranspose1d(20, 17, 4, 2), (3, 20, 75)),
}


@pytest.fixture(scope="module")
def emulated():
    with pytest.MonkeyPatch.context() as patch:
        target = os.environ.get("WORKBENCH_CXXFLAGS") or " ".join(build._target_flags())
        patch.setenv("WORKBENCH_CXXFLAGS", f"{target} -DWB_EMULATE_BF16 -O1")
        backend = CpuBackend(CpuKernels(build.build()))
    backend.self_test()
    assert backend.kernels.has_bf16_products
    return backend


@pytest.fixture(params=["native", "emulated"])
def cpu(request, monkeypatch):
    if request.param == "emulated":
        backend = request.getfixturevalue("emulated")
        monkeypatch.setattr(backends, "_load_cpu", lambda: backend)
    return backends.load_cpu()


def sparse(layer, **options):
    wb.sparsify(layer, torch.optim.SGD(layer.parameters()), backend="cpu", **options)
    return layer


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_under_autocast_is_exact_and_rounds_its_weight_as_a_cast_does(cpu, name, mask):
    make, shape = LAYERS[name]
    layer = make()
    with torch.no_grad():
        layer.weight.copy_(integers(*layer.weight.shape) * (1 + 2**-10))
        layer.bias.copy_(integers(*layer.bias.shape))
    exact = copy.deepcopy(layer).double()
    exact.weight.data = sparse(layer, **MASKS[mask]).weight.detach().bfloat16().double()
    x = integers(*shape).bfloat16().requires_grad_()
    wide = x.detach().double().requires_grad_()
    expected = exact(wide)
    dy = integers(*expected.shape)
    expected.backward(dy.double())
    with torch.autocast("cpu"):
        y = layer(x)
    y.backward(dy.bfloat16())
    assert torch.equal(y, expected.bfloat16()) and torch.equal(x.grad, wide.grad.bfloat16())
    kept = 1 if mask == "SR-STE" else layer.weight != 0
    assert layer.weight.grad.dtype == torch.float32
    assert torch.equal(layer.weight.grad.bfloat16(), (exact.weight.grad * kept).bfloat16())
    assert torch.equal(layer.bias.grad, exact.bias.grad.bfloat16().float())


@pytest.mark.parametrize("name", LAYERS)
def test_autocast_makes_no_copy_of_the_weight_or_its_gradient(cpu, name):
    make, shape = LAYERS[name]
    layer, x = sparse(make(), pattern="2:4t"), torch.ones(shape, dtype=torch.bfloat16)
    with torch.profiler.profile(record_shapes=True) as profile, torch.autocast("cpu"):
        layer(x.requires_grad_()).sum().backward()
    cast = [event.input_shapes[0] for event in profile.events() if event.name == "aten::_to_copy"]
    assert list(layer.bias.shape) in cast and list(layer.weight.shape) not in cast


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("way", ["masked", "auto", "sliced", "torch.func"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_dense_product_obeys_autocast_too(name, way, dtype):
    """At a tenth, `auto` multiplies densely."""
    make, shape = LAYERS[name]
    layer, x = make(), integers(*shape, most=1).to(dtype)
    layer.weight.data, layer.bias.data = (integers(*p.shape, most=1) for p in layer.parameters())
    stock = copy.deepcopy(layer)
    options = {"backend": "masked" if way == "masked" else "auto"}
    options |= {"memory_budget": "64 MB"} if way == "sliced" else {}
    wb.sparsify(
        layer, torch.optim.SGD(layer.parameters()), "sr_ste", "unstructured", 0.1, **options
    )
    with torch.autocast("cpu"):
        y = torch.func.vjp(layer, x)[0] if way == "torch.func" else layer(x)
        wanted = stock(x)
    assert y.dtype == torch.bfloat16 and torch.equal(y, wanted)
    if way != "torch.func":
        y.sum().backward(), wanted.sum().backward()
        torch.testing.assert_close(layer.weight.grad.bfloat16(), stock.weight.grad.bfloat16())


def test_a_second_derivative_under_autocast(cpu):
    ours = sparse(nn.Linear(16, 8), pattern="2:4t", method="sr_ste")
    stock, x = nn.Linear(16, 8), torch.randn(5, 16, requires_grad=True)
    stock.load_state_dict(ours.state_dict())
    for layer in (ours, stock):
        with torch.autocast("cpu"):
            y = layer(x)
        (dx,) = torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)
        dx.square().sum().backward()
    torch.testing.assert_close(ours.weight.grad, stock.weight.grad, atol=0, rtol=2**-7)


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_weight_packed_once_serves_with_and_without_autocast(cpu, tokens):
    stock = nn.Linear(64, 32, bias=False)
    stock.weight.data = integers(32, 64) * (1 + 2**-10)
    wb.save_packed(wb.sparsify(stock).finalize(), "layer.safetensors")
    ours = wb.load_packed("layer.safetensors", nn.Linear(64, 32, bias=False), backend="cpu")
    for enabled in (True, False, True):
        with torch.autocast("cpu", enabled=enabled):
            assert torch.equal(ours(x := integers(tokens, 64)), stock(x))


@pytest.mark.parametrize("mask", ["2:4t", "lists"])
def test_nan_stays_in_its_token_and_does_not_linger(cpu, mask):
    layer, x = sparse(nn.Linear(150, 16), **MASKS[mask]).bfloat16(), integers(70, 150).bfloat16()
    for token in (0, 21, 69):
        y = layer(x.index_fill(0, torch.tensor(token), math.nan))
        assert y.isnan().any(1).nonzero().tolist() == [[token]]
    layer(x[:3]).sum().backward()
    assert layer.weight.grad.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sparsity", [0.5, 0.8, 0.97])
def test_no_bit_depends_on_the_tile_or_the_threads(cpu, threads, sparsity, dtype):
    kernels, mask = cpu.kernels, torch.rand(130, 900) > sparsity
    weight, x, dy = (torch.randn(shape).to(dtype) for shape in (mask.shape, (520, 900), (520, 130)))

    def results(tile):
        kernels.force_tile(tile), threads(1 + tile % 3)
        y = kernels.product(x, kernels.pack(weight * mask), 130, None)
        return y, kernels.weight_gradient(dy, x, mask)

    try:
        *forced, timed = map(results, [*range(6), -1])
    finally:
        kernels.force_tile(-1)
    torch.testing.assert_close(forced, [timed] * 6, atol=0, rtol=0)
    torch.testing.assert_close(timed[1], dy.float().T @ x.float() * mask, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("outputs", [96, 1024, 1040])
@pytest.mark.parametrize("mask", ["2:4t", "lists"])
def test_whole_lines_of_an_output_are_rounded_as_a_cast_does(cpu, mask, outputs):
    """The wider two are large enough to bypass the caches, and the last is not made of lines."""
    layer, x = nn.Linear(40, outputs), integers(1031, 40)
    layer.weight.data, layer.bias.data = 7 * integers(outputs, 40), integers(outputs)
    sparse(layer, **MASKS[mask])
    x[500] = math.nan
    with torch.autocast("cpu"):
        y = layer(x)
    wanted = nn.functional.linear(x, layer.weight, layer.bias).bfloat16()
    assert y[500].isnan().any()
    y[500] = wanted[500] = 0
    assert torch.equal(y, wanted)
