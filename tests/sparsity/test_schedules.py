import random

import pytest
import torch
from torch import nn

import workbench as wb
from tests.oracles import magnitude_mask, pruned, train
from workbench import schedules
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
        (schedules.OneShot(at=11), 10, "beyond the run"),
        (schedules.Cubic(warmup=0.8), 10, "must come after warmup"),
        (schedules.Linear(end=11), 10, "an earlier `end`"),
        (schedules.Alternating(1, 1, 1, 1, warmup=0), None, "give total_steps"),
        (lambda step, total: step / 5, 10, "at step 6 must be a number from 0 to 1"),
        (Constant, 10, "a name, a function or an object"),
        ("constnat", 10, "Did you mean 'constant'"),
    ],
)
def test_refusals(schedule, total_steps, message):
    with pytest.raises(wb.InputError, match=message):
        setup(schedule, total_steps)


def zeros_over_time(schedule, steps, pattern="unstructured", sparsity=0.8, method="ste", size=20):
    model = nn.Linear(size, 5)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    sparsifier = wb.sparsify(
        model, optimizer, method, pattern, sparsity, schedule, total_steps=steps
    )
    counts = []
    for _ in range(steps + 1):
        counts.append(int((~sparsifier.masks()["weight"]).sum()))
        train(model, optimizer, 1, torch.randn(4, size))
    return counts


@pytest.mark.parametrize(
    ("schedule", "zeros"),
    [
        ("one_shot", [0, 0, 0, 0, 80, 80, 80, 80, 80]),
        (schedules.OneShot(at=2, dense_finish=0.25), [0, 0, 80, 80, 80, 80, 0, 0, 0]),
        (schedules.Linear(end=4), [0, 20, 40, 60, 80, 80, 80, 80, 80]),
        (
            schedules.Linear(end=1.0, initial=0.5, refresh_every=3),
            [40] * 3 + [55] * 3 + [70, 70, 80],
        ),
        (schedules.Cubic(warmup=2, end=6), [0, 0, 0, 46, 70, 79, 80, 80, 80]),
        ("cosine", [80] * 9),
        (schedules.Alternating(1, 1, 2, 2, warmup=1), [0, 80, 0, 80, 0, 0, 80, 80, 80]),
        (schedules.Rounds(0.5), [0, 0, 50, 50, 75, 75, 80, 80, 80]),
        (lambda step, total: abs(1 - 2 * step / total), [80, 60, 40, 20, 0, 20, 40, 60, 80]),
    ],
)
@pytest.mark.parametrize("method", ["ste", "magnitude", "set"])
def test_each_schedule_on_100_weights(schedule, zeros, method):
    assert zeros_over_time(schedule, 8, method=method) == zeros


@pytest.mark.parametrize("method", ["sr_ste", "magnitude"])
def test_n_steps_down_and_a_ramp_eases_into_n_m(method):
    zeros = zeros_over_time(schedules.StepDown(end=8), 9, "1:16", None, method, size=16)
    assert zeros == [5 * (16 - n) for n in (15, 15, 8, 8, 4, 4, 2, 2, 1, 1)]
    zeros = zeros_over_time(schedules.Linear(end=5), 5, "2:4", None, method)
    assert zeros == [0, 10, 20, 30, 40, 50]


def test_a_ramp_into_n_m_removes_the_least_of_what_the_pattern_will():
    model = nn.Linear(8, 1)
    model.weight.data = torch.tensor([[1.0, 2, 3, 4, 50, 60, 70, 80]])
    optimizer = torch.optim.SGD(model.parameters())
    wb.sparsify(model, optimizer, schedule=schedules.Linear(initial=0.75), total_steps=4)
    assert model.weight.tolist() == [[0, 0, 3, 4, 0, 60, 70, 80]]


@pytest.mark.parametrize("seed", range(20))
def test_the_target_is_met_whatever_the_length_and_the_interval(seed):
    rng = random.Random(seed)
    steps, kind = rng.randint(1, 12), rng.choice([schedules.Linear, schedules.Cubic])
    schedule = kind(end=rng.uniform(0.01, 1), refresh_every=rng.randint(1, 5))
    zeros = zeros_over_time(schedule, steps, sparsity=0.45, method="gmp")
    assert zeros == sorted(zeros) and zeros[-1] == 45


def test_stepping_down_needs_n_m():
    with pytest.raises(wb.InputError, match="does not suit pattern 'unstructured'"):
        zeros_over_time("step_down", 8)
