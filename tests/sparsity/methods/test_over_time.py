"""static, gmp, asp, acdc and imp, each against its rule written out in stock torch."""

import copy

import pytest
import torch
from torch import nn

import workbench as wb
from tests.oracles import highest, magnitude_mask, mlp, train

X = torch.linspace(-2, 2, 160).sin().view(10, 16)


def setup(method, steps, make=torch.optim.Adam, pattern="unstructured", sparsity=0.8, **options):
    model = mlp(16, 25, 4)
    twin, optimizer = copy.deepcopy(model), make(model.parameters(), lr=0.01)
    sparsifier = wb.sparsify(
        model, optimizer, method, pattern, sparsity, total_steps=steps, **options
    )
    return model, optimizer, sparsifier, twin


def train_masked(model, optimizer, steps, masks):
    for step in range(steps + 1):
        with torch.no_grad():
            for name, mask in masks.items():
                model.get_parameter(name).mul_(mask)
        train(model, optimizer, step < steps, X)


def test_static_is_uniform_over_the_positions_and_ignores_the_weights():
    counts = torch.zeros(4, 8)
    for seed in range(200):
        model = nn.Linear(8, 4)
        model.weight.data = torch.arange(1.0, 33).view(4, 8)
        counts += wb.sparsify(model, None, "static", "unstructured", 0.75, seed=seed).masks()[
            "weight"
        ]
    assert counts.sum() == 200 * 8 and (counts - 50).abs().max() < 4 * 6.13  # deviations


def test_gmp_follows_the_cubic_and_removes_the_smallest():
    model, optimizer, sparsifier, _ = setup("gmp", 40)
    mask = sparsifier.masks()["0.weight"]
    for step in range(1, 41):
        model[0].weight.data = (weight := torch.randn(25, 16) * mask).clone()
        optimizer.step()
        mask, sparsity = sparsifier.masks()["0.weight"], 0.8 * (1 - max(0, 1 - step / 30) ** 3)
        assert torch.equal(mask, highest(weight.abs(), 400 - round(400 * sparsity)))


@pytest.mark.parametrize("make", [torch.optim.Adam, torch.optim.Adagrad, torch.optim.NAdam])
def test_asp_trains_prunes_and_trains_afresh(make):
    model, optimizer, sparsifier, twin = setup("asp", 10, make, "2:4", None)
    train(model, optimizer, 10, X)
    train(twin, make(twin.parameters(), lr=0.01), 5, X)
    masks = {name: magnitude_mask(twin.get_parameter(name), "2:4") for name in sparsifier.masks()}
    train_masked(twin, make(twin.parameters(), lr=0.01), 5, masks)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert [sparsifier.rate_clock(step) for step in (4, 5, 9)] == [(4, 5), (0, 5), (4, 5)]


def test_acdc_alternates_as_published_and_a_release_changes_nothing():
    model, optimizer, sparsifier, _ = setup("acdc", 100, allocation="uniform")
    events, was_sparse = [], False
    for step in range(1, 101):
        model.zero_grad()
        if not was_sparse:
            model[0].weight.data = torch.randn(25, 16)
        before, optimizer.state[model[0].bias]["mark"] = model[0].weight.detach().clone(), 1
        optimizer.step()
        if (sparse := not sparsifier.masks()["0.weight"].all()) != was_sparse:
            events.append(step)
            assert torch.equal(model[0].weight, before * highest(before.abs(), 80))
            assert bool(optimizer.state) == sparse
        was_sparse = sparse
    assert events == [*range(10, 80, 5), 85] and was_sparse


@pytest.mark.parametrize("rewind", [0, 2, None])
def test_imp_removes_a_fifth_in_each_round_and_rewinds(rewind):
    start, method = rewind or 0, wb.methods.IMP(rewind=rewind)
    model, optimizer, sparsifier, twin = setup(
        method, start + 20, sparsity=0.55, allocation="uniform"
    )
    train(twin, first := torch.optim.Adam(twin.parameters(), lr=0.01), start, X)
    ticket = copy.deepcopy(twin.state_dict())
    train(twin, first, 4, X)
    train(model, optimizer, start + 4, X)
    for density in (0.8, 0.8**2, 0.8**3, 0.45):
        weights = {name: twin.get_parameter(name) for name in ("0.weight", "2.weight")}
        masks = {name: highest(w.abs(), round(density * w.numel())) for name, w in weights.items()}
        torch.testing.assert_close(sparsifier.masks(), masks)
        if rewind is not None:
            expected = {name: value * masks.get(name, 1) for name, value in ticket.items()}
            torch.testing.assert_close(model.state_dict(), expected, atol=0, rtol=0)
            twin.load_state_dict(ticket)
        train_masked(twin, torch.optim.Adam(twin.parameters(), lr=0.01), 4, masks)
        train(model, optimizer, 4, X)
        torch.testing.assert_close(
            model[2].bias, twin[2].bias if rewind is None or density == 0.45 else ticket["2.bias"]
        )
    clock = [sparsifier.rate_clock(start + step) for step in (3, 4, 19)]
    assert clock == [(start + step, start + 4) for step in (3, 0, 3)]


@pytest.mark.parametrize("method", ["static", "gmp", "imp"])
def test_zeros_from_before_stay_zero(method):
    model = nn.Linear(16, 16)
    model.weight.data *= (alive := torch.rand(16, 16) < 0.25)
    optimizer = torch.optim.Adam(model.parameters())
    wb.sparsify(model, optimizer, method, schedule=wb.schedules.Linear(initial=0.1), total_steps=8)
    train(model, optimizer, 8, X)
    assert not model.weight[~alive].any() and wb.check_mask(model.weight, "2:4")


@pytest.mark.parametrize(
    ("method", "steps", "options", "message"),
    [
        ("imp", 5, {}, "takes 9 rounds .* only 5 steps"),
        (wb.methods.IMP(rewind=5), 50, {"schedule": "cubic"}, "before the first round ends"),
        ("gmp", 10, {"schedule": {"dense_finish": 0.5}}, "an earlier `end`"),
    ],
)
def test_refusals(method, steps, options, message):
    with pytest.raises(wb.InputError, match=message):
        setup(method, steps, **options)
