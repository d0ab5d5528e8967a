import copy

import pytest
import torch
from torch import nn

import workbench as wb
from tests.oracles import magnitude_mask, mlp, pruned, textbook_sr_ste, train

MODELS = {
    "mlp": lambda: mlp(16, 22, 6),
    "transformer": lambda: nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True),
    "lstm": lambda: nn.LSTM(16, 8, batch_first=True),
}


@pytest.mark.parametrize("backend", ["cpu", "masked"])
@pytest.mark.parametrize(
    ("method", "decay", "pattern"), [("ste", 0, "2:4"), (wb.methods.SRSTE(0.05), 0.05, "2:4t")]
)
@pytest.mark.parametrize("kind", MODELS)
def test_straight_through_matches_the_textbook(kind, method, decay, pattern, backend):
    model = MODELS[kind]()
    reference, batches = copy.deepcopy(model), torch.randn(10, 4, 5, 16)

    def loss_of(forward, step):
        y = forward(batches[step])
        return (y[0] - batches[step, 0, :, :1]).square().mean()

    ours, theirs = (torch.optim.AdamW(m.parameters(), 0.01, eps=1e-4) for m in (model, reference))
    sparsifier = wb.sparsify(model, ours, method, pattern, backend=backend)
    first = sparsifier.masks()
    for step in range(10):
        ours.zero_grad()
        loss_of(model, step).backward()
        ours.step()

    expected = textbook_sr_ste(reference, theirs, first, loss_of, 10, decay, pattern)
    torch.testing.assert_close({name: model.get_parameter(name) for name in first}, expected)
    latent = {name: reference.get_parameter(name) for name in first}
    torch.testing.assert_close(sparsifier.latent(), latent)
    assert any((first[name] != mask).any() for name, mask in sparsifier.masks().items())


@pytest.mark.parametrize("backend", ["cpu", "masked"])
@pytest.mark.parametrize(
    "make", [lambda p: torch.optim.SGD(p, 0.1, momentum=0.9), lambda p: torch.optim.AdamW(p, 0.1)]
)
def test_a_fixed_mask_holds_against_old_momentum(make, backend):
    model, x = nn.Linear(16, 8), torch.randn(4, 16)
    optimizer = make(model.parameters())
    train(model, optimizer, 3, x)
    mask = magnitude_mask(model.weight, "2:4")
    wb.sparsify(model, optimizer, backend=backend)
    for _ in range(5):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        assert torch.equal(model.weight.grad != 0, mask)  # so that clipping sees only live weights
        optimizer.step()
        assert torch.equal(model.weight != 0, mask)


def test_earlier_zeros_stay_zero_under_a_fixed_mask():
    model = nn.Linear(16, 16)
    alive = torch.rand(16, 16) < 0.25
    model.weight.data *= alive
    optimizer = torch.optim.Adam(model.parameters())
    wb.sparsify(model, optimizer)
    train(model, optimizer, 5, torch.randn(4, 16))
    assert not model.weight[~alive].any() and wb.check_mask(model.weight, "2:4")


def test_a_layer_that_starts_at_zero_still_learns():
    model = nn.Linear(8, 8)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.Adam(model.parameters())
    wb.sparsify(model, optimizer)
    train(model, optimizer, 1, torch.randn(4, 8))
    assert model.weight.count_nonzero() == 32


def test_dense_trains_as_if_we_were_not_there():
    model, x = mlp(8, 8, 4), torch.randn(4, 8)
    stock = copy.deepcopy(model)
    ours, theirs = (torch.optim.Adam(m.parameters()) for m in (model, stock))
    sparsifier = wb.sparsify(model, ours, "dense", backend="cpu")
    train(model, ours, 3, x)
    train(stock, theirs, 3, x)
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), atol=0, rtol=0)
    assert all(mask.all() for mask in sparsifier.masks().values())
    assert {record.pattern for record in sparsifier.report().values()} == {"dense"}


def test_a_score_of_ones_own():
    model = nn.Linear(8, 4)
    expected = model.weight.detach() * magnitude_mask(1 / model.weight, "2:4")
    wb.sparsify(model, method=wb.methods.Magnitude(score=lambda weight: -weight.abs()))
    assert torch.equal(model.weight, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_the_model_may_change_dtype_afterwards(dtype):
    model = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    sparsifier = wb.sparsify(model, optimizer, "sr_ste", "2:4t", backend="cpu")
    train(model.to(dtype), optimizer, 2, torch.randn(4, 8).to(dtype))
    assert torch.equal(model.weight, pruned(sparsifier.latent()["weight"]))


@pytest.mark.parametrize("backend", ["cpu", "masked"])
def test_nan_and_infinity_still_give_a_valid_mask(backend):
    model = nn.Linear(8, 8)
    model.weight.data[0], model.weight.data[:, 5] = torch.nan, torch.inf
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    sparsifier = wb.sparsify(model, optimizer, "sr_ste", "2:4t", backend=backend)
    train(model, optimizer, 2, torch.randn(4, 8))
    assert wb.check_mask(sparsifier.masks()["weight"], "2:4t")
    assert wb.check_mask(model.weight, "2:4t")
