"""Stock attention and Hugging Face's Conv1D on the kernels, against the stock modules."""

import copy
import itertools
import pickle
import random
import re

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import workbench as wb
from workbench import backends


def pair(stock, **options):
    ours = copy.deepcopy(stock)
    sparsifier = wb.sparsify(ours, pattern="2:4t", backend="cpu", **options)
    stock.load_state_dict(ours.state_dict())
    return ours, stock, sparsifier


def random_call(rng):
    """A module and its arguments."""
    flip = {name: rng.random() < 0.5 for name in ("bias", "batch_first")}
    flip |= {name: rng.random() < 0.3 for name in ("add_bias_kv", "add_zero_attn")}
    kind, batch = rng.choice(["self", "cross", "apart", "widths"]), rng.choice([(), (3,), (3,)])
    widths = {"kdim": 12, "vdim": 8} if kind == "widths" else {}
    module = nn.MultiheadAttention(16, 2, rng.choice([0, 0.5]), **flip, **widths)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.3)

    def sequence(length, width):
        shape = (*batch, length) if flip["batch_first"] else (length, *batch)
        return torch.randn(*shape, width, requires_grad=True)

    query, length = sequence(5, 16), 5 if kind == "self" else 7
    key = query if kind == "self" else sequence(7, module.kdim)
    value = key if kind in ("self", "cross") else sequence(7, module.vdim)
    boolean = rng.random() < 0.5

    def mask(*shape):
        hidden = (torch.rand(shape) < 0.3) & (torch.arange(length) > 0)
        return hidden if boolean else torch.randn(shape)

    options = {name: rng.random() < 0.5 for name in ("need_weights", "average_attn_weights")}
    options["key_padding_mask"] = rng.choice([None, mask(*batch, length)])
    options["attn_mask"] = rng.choice([None, mask(5, length), mask(6 if batch else 2, 5, length)])
    if boolean and rng.random() < 0.3:
        options |= {"attn_mask": torch.ones(5, length).triu(1).bool(), "is_causal": True}
    return module.train(rng.random() < 0.5), (query, key, value), options


def test_every_form_of_call(products):
    rng = random.Random(0)
    for _ in range(120):
        module, inputs, options = random_call(rng)
        results = []
        products.clear()
        for own in pair(module)[:2]:
            torch.manual_seed(1)
            y, weights = own(*inputs, **options)
            y = nn.functional.dropout(y)  # which draws in the order of memory
            loss = y.square().sum() + (0 if weights is None else weights.square().sum())
            results.append((y, weights, torch.autograd.grad(loss, [*inputs, *own.parameters()])))
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
        assert len(products) == (4 if inputs[0] is inputs[2] else 8)


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x: m(x[..., :8], x, x),
        lambda m, x: m(x, x[:, :1], x[:, :1]),
        lambda m, x: m(x, x[0], x[0]),
        lambda m, x: m(x, x, x[:2]),
        lambda m, x: m(x.double(), x.double(), x.double()),
        lambda m, x: m(x, x, x, attn_mask=torch.zeros(4, 4)),
        lambda m, x: m(x, x, x, key_padding_mask=torch.zeros(3, 5).long()),
        lambda m, x: m(x, x, x, is_causal=True),
    ],
)
def test_bad_input_raises_what_the_stock_module_does(call):
    ours, stock, _ = pair(nn.MultiheadAttention(16, 2))
    with pytest.raises(Exception) as error:
        call(stock, torch.randn(5, 3, 16))
    with pytest.raises(error.type, match=re.escape(str(error.value))):
        call(ours, torch.randn(5, 3, 16))


@pytest.mark.parametrize(("layers", "count"), [("out_proj", 1), ("in_proj_weight", 1), (None, 2)])
def test_each_projection_is_its_own_layer(layers, count, products):
    (ours, stock, sparsifier), x = (
        pair(nn.MultiheadAttention(16, 2), layers=layers),
        torch.randn(5, 16),
    )
    torch.testing.assert_close(pickle.loads(pickle.dumps(ours))(x, x, x), stock(x, x, x))
    assert len(products) == [r.backend for r in sparsifier.report().values()].count("cpu") == count
    assert b"workbench" not in pickle.dumps(sparsifier.finalize())


def test_a_transformer_compiles_to_one_graph(products):
    ours, stock, _ = pair(nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True))
    x = torch.randn(2, 5, 16)
    torch.compiler.reset()
    torch.testing.assert_close(
        torch.compile(ours, backend="aot_eager", fullgraph=True)(x), stock(x)
    )
    assert len(products) == 4


@pytest.mark.parametrize(("nf", "nx"), list(itertools.product([8, 12], [8])))
def test_hugging_faces_conv1d(nf, nx, products):
    ours, stock, sparsifier = pair(Conv1D(nf, nx))
    x, results = torch.randn(2, 3, nx, requires_grad=True), []
    for layer in (ours, stock):
        x.grad = None
        (y := layer(x)).square().sum().backward()
        results.append((y, x.grad, layer.weight.grad * sparsifier.masks()["weight"]))
    torch.testing.assert_close(*results)
    assert sparsifier.report()["weight"].backend == "cpu" and products == [(6, nx), (6, nf)]
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        ours(torch.ones(2, nx + 1))


@pytest.mark.parametrize("kind", ["conv1d", "cross-attention"])
def test_a_view_of_the_weight_gets_a_sampled_gradient(kind, monkeypatch):
    kernels, masks = backends.load_cpu().kernels, []
    gradient = kernels.weight_gradient
    monkeypatch.setattr(kernels, "weight_gradient", lambda *a: masks.append(a[2]) or gradient(*a))
    ours = Conv1D(12, 8) if kind == "conv1d" else nn.MultiheadAttention(8, 2)
    inputs = torch.randn(1 if kind == "conv1d" else 3, 5, 2, 8)
    optimizer = torch.optim.SGD(ours.parameters())
    sparsifier = wb.sparsify(ours, optimizer, "magnitude", "unstructured", 0.8, backend="cpu")
    stock = copy.deepcopy(ours)
    wb.sparsify(stock, method="dense").finalize()
    for layer in (stock, ours):
        layer(*inputs)[0].square().sum().backward()
    for name, mask in sparsifier.masks().items():
        torch.testing.assert_close(
            ours.get_parameter(name).grad, stock.get_parameter(name).grad * mask
        )
    assert len(masks) == (1 if kind == "conv1d" else 4) and None not in masks

    weights = [layer.get_parameter(next(iter(sparsifier.masks()))) for layer in (stock, ours)]
    losses = [layer(*inputs)[0].square().sum() for layer in (stock, ours)]
    torch.testing.assert_close(*map(torch.autograd.grad, losses, weights))  # which is whole
