import copy
import gc
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import workbench as wb
from tests.oracles import mlp, train

X = torch.linspace(-2, 2, 64).sin().view(8, 8)


def setup(method="sr_ste", **options):
    model = mlp(8, 12, 4)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    return model, optimizer, wb.sparsify(model, optimizer, method, backend="cpu", **options)


@pytest.mark.parametrize("order", [1, -1], ids=["model first", "sparsifier first"])
@pytest.mark.parametrize("stop", [1, 4, 9])
@pytest.mark.parametrize("method", ["magnitude", "sr_ste"])
def test_a_resume_is_exact(method, stop, order):
    schedule = wb.schedules.Constant(warmup=2, refresh_every=3, dense_finish=2)
    first = setup(method, schedule=schedule, total_steps=10)
    train(*first[:2], stop, X)
    torch.save([part.state_dict() for part in first], "state.pt")
    second = setup(method, schedule=schedule, total_steps=10)
    saved = torch.load("state.pt", weights_only=True)
    for part, state in list(zip(second, saved, strict=True))[::order]:
        part.load_state_dict(state)
    for _ in range(10 - stop):
        for model, optimizer, _ in (first, second):
            train(model, optimizer, 1, X)
        torch.testing.assert_close(first[0].state_dict(), second[0].state_dict(), atol=0, rtol=0)
        assert first[2].stats() == second[2].stats()


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"method": "ste"}, {}, "of method 'ste'"),
        ({"pattern": "1:4"}, {}, "has pattern and shape"),
        ({"exclude": "2"}, {}, "differ in layers: 2.weight"),
        ({}, {"format": 2}, "has format 2"),
    ],
)
def test_the_state_of_another_setup_is_refused(options, change, message):
    with pytest.raises(wb.InputError, match=message):
        setup()[2].load_state_dict({**setup(**options)[2].state_dict(), **change})


@pytest.mark.parametrize("method", ["magnitude", "sr_ste"])
def test_finalize_leaves_a_stock_model(method):
    model, optimizer, sparsifier = setup(method)
    train(model, optimizer, 2, X)
    before = model(X)
    assert sparsifier.finalize() is model
    torch.testing.assert_close(model(X), before)
    assert b"workbench" not in pickle.dumps(model)
    train(model, optimizer, 1, X)
    assert not wb.check_mask(model[0].weight)


@pytest.mark.parametrize("method", ["magnitude", "sr_ste"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("steps", [0, 1])
def test_a_copy_is_equal_and_independent(steps, clone, method):
    model, optimizer, sparsifier = setup(method)
    train(model, optimizer, steps, X)
    twin, latent = clone(model), sparsifier.latent()
    assert torch.equal(twin(X), model(X))
    twin.load_state_dict(mlp(8, 12, 4).state_dict())
    wb.sparsify(twin, pattern="1:4").finalize()
    assert type(twin[0]) is nn.Linear and type(model[0]) is not nn.Linear
    torch.testing.assert_close(sparsifier.latent(), latent, atol=0, rtol=0)
    train(model, optimizer, 2, X)
    assert model[0].weight.count_nonzero() == 48


def test_a_second_call_replaces_the_first_and_keeps_its_latent_weights():
    results = []
    for calls in (1, 3):
        torch.manual_seed(0)
        model = mlp(8, 12, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for _ in range(calls):
            sparsifier = wb.sparsify(model, optimizer, wb.methods.SRSTE(0.1))
        train(model, optimizer, 3, X)
        results.append(sparsifier.latent())
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_nothing_outlives_its_model():
    model, optimizer, sparsifier = setup("magnitude")
    train(model, optimizer, 1, X)
    alive = weakref.ref(sparsifier)
    del model, optimizer, sparsifier
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("method", ["magnitude", "sr_ste"])
def test_a_state_stored_by_the_first_release_resumes(method):
    """stored/format-1.pt was written at commit 5bf6e78, which also took the four steps."""
    stored = torch.load(Path(__file__).parent / "stored/format-1.pt", weights_only=True)[method]
    model = mlp(8, 12, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    sparsifier = wb.sparsify(model, optimizer, method, schedule={"warmup": 1, "refresh_every": 2})
    model.load_state_dict(stored["model"])
    sparsifier.load_state_dict(stored["sparsifier"])
    train(model, optimizer, 4, X)
    torch.testing.assert_close(sparsifier.latent(), stored["four steps later"])
    assert sparsifier.stats()["mask/ever_active"] >= 0.5


def test_sparsity_is_counted_from_the_weights():
    model, _, sparsifier = setup("magnitude")
    model[0].weight.data.fill_(1)
    assert sparsifier.report()["0.weight"].sparsity == 0
    assert sparsifier.stats()["mask/sparsity"] == 24 / (96 + 48)
