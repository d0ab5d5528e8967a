"""Sparse convolutions against stock torch in float64. Small integers make every result exact."""

import copy
import math
import random
import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import workbench as wb
from tests.nn.convolutions import as_integers, assert_like_stock, random_convolution
from tests.oracles import integers, train
from workbench import backends

MASKS = [{"pattern": "unstructured", "sparsity": s} for s in (0.1, 0.8)]


@pytest.fixture
def native(monkeypatch):
    """The name of each native function that is called, with `masked` after a sampled gradient."""
    kernels, calls = backends.load_cpu().kernels, []
    call = kernels.call

    def is_mask(argument):
        return isinstance(argument, torch.Tensor) and argument.dtype == torch.bool

    def record(name, *arguments):
        if "pack" not in name and ("convol" in name or "gradient" in name):
            calls.append(name + " masked" * ("gradient" in name and any(map(is_mask, arguments))))
        call(name, *arguments)

    monkeypatch.setattr(kernels, "call", record)
    return calls


@pytest.mark.parametrize("seed", range(6))
def test_any_geometry_runs_on_the_kernel(seed, native):
    rng = random.Random(seed)
    for _ in range(40):
        layer, x = random_convolution(rng)
        native.clear()
        assert_like_stock(layer, x, backend="cpu", **rng.choice(MASKS))
        assert {name.split()[0] for name in native} == {
            *("wb_convolve", "wb_convolve_back", "wb_convolution_weight_gradient")
        }


@pytest.mark.parametrize("mask", [{"pattern": "2:4t"}, MASKS[1]], ids=["strips", "lists"])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv2d(36, 530, 3, padding=1), (2, 36, 9, 11)),
        (lambda: nn.Conv1d(4, 1600, 1), (1, 4, 30)),
        (lambda: nn.Conv1d(4, 8, 301, padding=150), (2, 4, 70)),
        (lambda: nn.ConvTranspose2d(40, 20, 4, 2, 1), (3, 40, 9, 17)),
        (lambda: nn.Conv2d(8, 8, 3, stride=2), (5, 8, 41, 39)),
    ],
)
def test_sizes_beyond_one_tile(make, shape, mask):
    assert_like_stock(as_integers(make()), integers(*shape), backend="cpu", **mask)


@pytest.mark.parametrize("mask", [{"pattern": "2:4t"}, MASKS[1]], ids=["strips", "lists"])
def test_no_bit_depends_on_the_thread_count(mask, threads):
    layer, x = nn.Conv2d(40, 136, 3), torch.randn(3, 40, 12, 12, requires_grad=True)
    wb.sparsify(layer, backend="cpu", **mask)
    results = []
    for count in (1, 2, 5):
        threads(count)
        layer.zero_grad()
        (y := layer(x)).square().sum().backward()
        whole = torch.autograd.grad(layer(x).square().sum(), [x, layer.weight])
        results.append([y, layer.weight.grad, *whole])
    torch.testing.assert_close(results[1:], [results[0]] * 2, atol=0, rtol=0)


def test_nan_stays_inside_its_windows():
    layer, x = nn.Conv2d(4, 4, 3, padding=1), torch.randn(3, 4, 5, 5)
    x[1, :, 0, 4] = math.nan  # beside the next row's first pixel, in memory
    wb.sparsify(layer, backend="cpu")
    expected = torch.zeros(3, 5, 5, dtype=torch.bool)
    expected[1, :2, 3:] = True
    assert torch.equal(layer(x).isnan().any(1), expected)


def test_a_transposed_convolution_takes_output_size(native):
    layer, x = as_integers(nn.ConvTranspose2d(4, 4, 3, stride=3)), integers(1, 4, 2, 2)
    wb.sparsify(layer, backend="cpu")
    expected = nn.functional.conv_transpose2d(x, layer.weight, layer.bias, 3, 0, (2, 1))
    assert torch.equal(layer(x, output_size=(8, 7)), expected) and native


@pytest.mark.parametrize(
    ("make", "x"),
    [
        (lambda: nn.Conv2d(4, 4, 3), torch.ones(1, 5, 6, 6)),
        (lambda: nn.Conv2d(4, 4, 3), torch.ones(6, 6)),
        (lambda: nn.Conv2d(4, 4, 3), torch.ones(1, 1, 4, 6, 6)),
        (lambda: nn.Conv2d(4, 4, 3), torch.ones(1, 4, 2, 6)),
        (lambda: nn.Conv2d(4, 4, 3, stride=4), torch.ones(1, 4, 2, 6)),
        (lambda: nn.Conv2d(4, 4, 3), torch.ones(1, 4, 0, 6)),
        (lambda: nn.Conv2d(4, 4, 3), torch.ones(1, 4, 6, 6).double()),
        (lambda: nn.Conv2d(4, 4, 3), torch.ones(1, 4, 6, 6).long()),
        (lambda: nn.Conv2d(4, 4, 3), torch.ones(1, 4, 6, 6).to_sparse()),
        (lambda: nn.Conv2d(4, 4, 3), [1.0]),
        (lambda: nn.Conv2d(4, 4, 3, stride=0), torch.ones(1, 4, 6, 6)),
        (lambda: nn.Conv2d(4, 4, 3, padding=-1), torch.ones(1, 4, 6, 6)),
        (lambda: nn.Conv1d(4, 4, 3, padding=3, padding_mode="reflect"), torch.ones(1, 4, 3)),
        (lambda: nn.Conv1d(4, 4, 3, padding=4, padding_mode="circular"), torch.ones(1, 4, 3)),
        (lambda: nn.ConvTranspose1d(4, 4, 3, output_padding=1), torch.ones(1, 4, 3)),
        (lambda: nn.ConvTranspose1d(4, 4, 3, padding=3), torch.ones(1, 4, 2)),
        (lambda: nn.ConvTranspose1d(4, 8, 3), torch.ones(1, 8, 3)),
        (lambda: nn.Linear(4, 8), torch.ones(1, 8)),
        (lambda: nn.Linear(4, 8), torch.ones(1, 4).double()),
    ],
)
@pytest.mark.parametrize("budget", [None, "1 GB"])
def test_bad_input_raises_what_the_stock_layer_does(make, x, budget, native, products):
    layer = make()
    with pytest.raises(Exception) as stock:
        layer(x)
    wb.sparsify(layer, backend="cpu", memory_budget=budget)
    with pytest.raises(stock.type, match=re.escape(str(stock.value))):
        layer(x)
    assert not native and not products


def test_another_device_and_an_empty_batch_are_torchs_business(native):
    layer = nn.Conv2d(4, 8, 3)
    wb.sparsify(layer, backend="cpu")
    assert layer(torch.ones(0, 4, 6, 6)).shape == (0, 8, 4, 4)
    assert layer(torch.ones(1, 4, 6, 6, device="meta")).is_meta
    assert not native


def test_a_subclass_with_its_own_forward_keeps_it():
    class Doubled(nn.Conv1d):
        def forward(self, x):
            return 2 * super().forward(x)

    layer = Doubled(4, 4, 1)
    record = wb.sparsify(layer, backend="cpu").report()["weight"]
    assert type(layer) is Doubled
    assert (record.backend, record.note) == ("masked", "Doubled has its own forward")


@pytest.fixture(params=["Conv2d", "ConvTranspose2d", "Linear"])
def pair(request):
    """A layer on the kernel under a fixed mask, a stock one with its weights, and an input."""
    sizes = (8, 8) if request.param == "Linear" else (8, 8, 3, 2, 1)
    ours = getattr(nn, request.param)(*sizes)
    stock = copy.deepcopy(ours)
    wb.sparsify(ours, pattern="2:4t", backend="cpu")
    stock.load_state_dict(ours.state_dict())
    return ours, stock, torch.randn(2, 8, 7, 8, requires_grad=True)


def second_derivative(layer, x):
    slopes = torch.autograd.grad(layer(x).square().sum(), [x, layer.weight], create_graph=True)
    return torch.autograd.grad(sum(s.square().sum() for s in slopes), [x, *layer.parameters()])


def recomputed(layer, x):
    return torch.autograd.grad(checkpoint(layer, x, use_reentrant=False).sum(), x)


def per_sample(layer, x):
    return torch.vmap(torch.func.grad(lambda one: layer(one).square().sum()))(x)


def in_place(layer, x):
    return torch.autograd.grad(layer(x).relu_().sum() + layer(x[0]).relu_().sum(), x)


def exported(layer, x):
    return torch.export.export(layer, (x.detach(),)).module()(x.detach())


def frozen(layer, x):
    return torch.autograd.grad(layer.requires_grad_(False)(x).square().sum(), x)


def asked_for(layer, x):
    return torch.autograd.grad(layer(x).square().sum(), layer.weight)


def seen_by_a_hook(layer, x):
    seen = []
    layer.weight.register_hook(lambda grad: seen.append(grad.clone()))
    layer(x).square().sum().backward()
    return seen


def of_a_copy(layer, x):
    (twin := copy.deepcopy(layer))(x).square().sum().backward()
    return twin.weight.grad


def of_a_stand_in(layer, x):
    weight = layer.weight.detach().clone().requires_grad_()
    torch.func.functional_call(layer, {"weight": weight}, x).square().sum().backward()
    return weight.grad


def written_outside_the_mask(layer, x):
    layer.weight.data.fill_(0.5)
    return layer(x)


def under_autocast(layer, x):
    with torch.autocast("cpu"):
        y = layer(x.detach().round())
    (slope,) = torch.autograd.grad(y.sum(), layer.weight)
    return torch.tensor([y.dtype == torch.bfloat16]), slope


@pytest.mark.parametrize(
    "use",
    [
        *(second_derivative, recomputed, per_sample, in_place, exported, frozen, asked_for),
        *(seen_by_a_hook, of_a_copy, of_a_stand_in, written_outside_the_mask, under_autocast),
    ],
)
def test_what_works_on_a_stock_layer_works_on_ours(pair, use):
    ours, stock, x = pair
    torch.testing.assert_close(use(ours, x), use(stock, x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"memory_budget": 0.5}, {"backend": "auto"}], ids=str)
def test_compiled_with_dynamic_shapes(pair, options, native):
    ours, stock, x = pair
    (mask,) = wb.sparsify(ours, **{"pattern": "2:4t", "backend": "cpu", **options}).masks().values()
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (pair[2], torch.randn(3, 8, 9, 8).to(memory_format=torch.channels_last)):
        results = []
        for layer in (compiled, stock):
            layer.zero_grad()
            leaf = x.detach().requires_grad_()
            (y := layer(leaf)).square().sum().backward()
            results.append((y, leaf.grad, layer.weight.grad * mask, layer.bias.grad))
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert sum("masked" in call for call in native) == (0 if "backend" in options else 2)


@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("mode", ["disabled", "input_channels"])
def test_opcheck(form, mode):
    x, weight = torch.randn(2, 4, 5, 6).to(memory_format=form), torch.randn(6, 4, 3, 1)
    spec = ("cpu", "2:4", mode, 3, False, None, None, False, 1, "zeros", *[[1, 1]] * 4, [0, 0])
    rest = None, None, None, True, True, *spec
    leaves = [t.requires_grad_() for t in (x, weight, torch.randn(6))]
    verdicts = torch.library.opcheck(torch.ops.workbench.layer_product, (*leaves, *rest))
    assert set(verdicts.values()) == {"SUCCESS"}
    with pytest.raises(wb.InputError, match="matching shapes"):
        torch.ops.workbench.layer_product(x[:, :3], weight, None, *rest)


def test_rigl_takes_the_whole_gradient_only_on_steps_that_grow(native):
    masks = {}
    for backend in ("masked", "cpu"):
        torch.manual_seed(0)
        layer, x = nn.Conv2d(8, 8, 3), torch.randn(2, 8, 6, 6)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        schedule = wb.schedules.Constant(refresh_every=3)
        options = {"sparsity": 0.8, "schedule": schedule, "total_steps": 9, "backend": backend}
        sparsifier = wb.sparsify(layer, optimizer, "rigl", "unstructured", **options)
        train(layer, optimizer, 6, x)
        masks[backend] = sparsifier.masks()
    assert ["masked" in call for call in native if "gradient" in call] == [True, True, False] * 2
    torch.testing.assert_close(*masks.values())
