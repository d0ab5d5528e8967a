"""A packed file loaded straight onto the kernels."""

import copy

import pytest
import torch
from torch import nn

import workbench as wb
from tests.nn.convolutions import as_integers
from tests.oracles import integers
from workbench import backends

LAYERS = {
    "linear": (lambda: nn.Linear(70, 37), (70,)),
    "convolution": (lambda: nn.Conv2d(8, 12, 3, groups=2, padding=1), (8, 5, 6)),
    "transposed": (lambda: nn.ConvTranspose1d(8, 12, 3, stride=2), (8, 9)),
}


@pytest.fixture
def packings(monkeypatch):
    library, names = backends.load_cpu().kernels._library, []

    def recorded(name):
        pack = getattr(library, name)
        return lambda *arguments: names.append(name) or pack(*arguments)

    for name in ("wb_pack", "wb_pack_vector", "wb_pack_convolution"):
        monkeypatch.setattr(library, name, recorded(name))
    return names


def served(make, backend="cpu", **mask):
    stock = wb.sparsify(as_integers(make()), backend="masked", **mask).finalize()
    wb.save_packed(stock, "model.safetensors")
    return wb.load_packed("model.safetensors", make(), backend=backend), stock


@pytest.mark.parametrize("mask", [{}, {"pattern": "unstructured", "sparsity": 0.9}], ids=str)
@pytest.mark.parametrize("layer", LAYERS)
def test_it_is_packed_once(layer, mask, packings):
    make, shape = LAYERS[layer]
    ours, stock = served(make, **mask)
    for batch in (3, 1, 40, 1):
        x = integers(batch, *shape)
        assert torch.equal(ours(x), stock(x))
    assert len(packings) == (2 if layer == "linear" else 1)
    assert not ours.training and "packed once for cpu" in repr(ours)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.add_(1),
        lambda layer: layer.load_state_dict(as_integers(nn.Linear(70, 37)).state_dict()),
        lambda layer: layer.requires_grad_().weight.data.add_(1),
        lambda layer: layer.half().weight.data.add_(1),
    ],
)
def test_a_change_that_torch_sees_is_followed(change):
    ours, x = served(LAYERS["linear"][0])[0], integers(2, 70, most=1)
    ours(x)
    change(ours)
    x = x.to(ours.weight.dtype)
    for layer in (ours, copy.deepcopy(ours)):
        assert torch.equal(layer(x), nn.functional.linear(x, ours.weight, ours.bias))


def test_the_input_still_has_a_gradient():
    (ours, stock), x = served(LAYERS["linear"][0]), integers(1, 70).requires_grad_()
    assert torch.equal(*(torch.autograd.grad(m(x).square().sum(), x)[0] for m in (ours, stock)))


def test_what_stays_on_stock_torch_is_named():
    with pytest.warns(wb.WorkbenchWarning, match=r"weight_ih \(no kernel for GRUCell\)"):
        served(lambda: nn.GRUCell(8, 8))


@pytest.mark.parametrize(
    ("backend", "error"), [("cutlass", wb.BackendError), ("cup", wb.InputError)]
)
def test_a_back_end_that_cannot_run_is_refused_before_any_weight_changes(backend, error):
    served(LAYERS["linear"][0])
    layer = nn.Linear(70, 37)
    with pytest.raises(error):
        wb.load_packed("model.safetensors", layer, backend=backend)
    assert layer.weight.all()
