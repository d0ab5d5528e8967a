import pytest
import torch
from torch import nn

import workbench as wb
from tests.oracles import magnitude_mask, pruned, train
from workbench.schedules import Constant


def setup(schedule, total_steps=10, method="ste"):
    model = nn.Linear(16, 16)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    sparsifier = wb.sparsify(
        model, optimizer, method, schedule=schedule, total_steps=total_steps, backend="cpu"
    )
    return model, optimizer, sparsifier


@pytest.mark.parametrize("method", ["magnitude", "sr_ste"])
@pytest.mark.parametrize(
    ("schedule", "phases"),
    [
        (None, "SSSSSSSSSSS"),
        (Constant(warmup=3), "dddSSSSSSSS"),
        ({"warmup": 0.2, "dense_finish": 0.3}, "ddSSSSSdddd"),
        (Constant(warmup=1.0), "ddddddddddS"),
        (Constant(warmup=0.01, dense_finish=1), "dSSSSSSSSdd"),
    ],
)
def test_which_steps_are_sparse_and_on_the_kernel(schedule, phases, method):
    model, optimizer, _ = setup(schedule, method=method)
    seen = ""
    for _ in range(11):
        sparse = type(model) is not nn.Linear
        seen += "S" if sparse else "d"
        # A fixed mask has nothing to put back, so a dense finish starts from its zeros.
        if sparse or method != "magnitude" or not seen.endswith("Sd"):
            assert model.weight.count_nonzero() == (128 if sparse else 256)
        train(model, optimizer, 1, torch.randn(4, 16))
    assert seen == phases


def test_the_mask_moves_only_when_it_is_refreshed():
    model, optimizer, sparsifier = setup(Constant(refresh_every=3))
    expected = sparsifier.masks()["weight"]
    for step in range(1, 21):
        model.weight.grad = torch.randn(16, 16)
        optimizer.step()
        if step % 3 == 0:
            expected = magnitude_mask(sparsifier.latent()["weight"], "2:4")
        assert torch.equal(model.weight != 0, expected) and expected.sum() == 128


def test_pruning_follows_the_warm_up_and_the_finish_brings_the_latent_back():
    model, optimizer, _ = setup(Constant(warmup=1, dense_finish=1), total_steps=3)
    model.weight.grad = torch.randn(16, 16)
    dense = model.weight.detach() - model.weight.grad
    optimizer.step()
    assert torch.equal(model.weight, pruned(dense, "2:4"))
    optimizer.step()
    assert torch.equal(model.weight, dense - model.weight.grad)


@pytest.mark.parametrize(
    ("schedule", "total_steps", "message"),
    [
        ({"warmup": 0.1}, None, "give total_steps"),
        ({"dense_finish": 2}, None, "give total_steps"),
        ({"warmup": 6, "dense_finish": 4}, 10, "no sparse step"),
        ({"warmup": 1.5}, 10, "fraction of the run from 0.0 to 1.0"),
        ({"warmup": -1}, 10, "whole number of steps"),
        ({"refresh_every": 0}, 10, "at least 1"),
        ({"warm_up": 1}, 10, "Did you mean 'schedule.warmup'"),
        ("constnat", 10, "Did you mean 'constant'"),
    ],
)
def test_refusals(schedule, total_steps, message):
    with pytest.raises(wb.InputError, match=message):
        setup(schedule, total_steps)
