import copy
import math

import pytest
import torch
from torch import nn

import workbench as wb
from tests.oracles import highest, mlp, train

methods, schedules = wb.methods, wb.schedules


def setup(method, pattern="unstructured", sparsity=0.75, lr=0.0, model=None, **options):
    model = nn.Linear(16, 16) if model is None else model
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    options = {"total_steps": 16, "backend": "cpu", **options}
    return model, optimizer, wb.sparsify(model, optimizer, method, pattern, sparsity, **options)


def backward(model, grad):
    """With `grad` as the dense gradient."""
    (model(torch.eye(16)) * grad.T).sum().backward()


def rigl_update(mask, weight, grad, fraction):
    active = int(mask.sum())
    stay = highest(weight.abs().masked_fill(~mask, -1), active - math.floor(fraction * active))
    return highest(grad.abs().masked_fill(stay, math.inf), active)


@pytest.mark.parametrize("backend", ["cpu", "masked"])
def test_rigl_drops_the_smallest_and_grows_the_steepest_along_a_cosine(backend):
    model, optimizer, sparsifier = setup("rigl", backend=backend, schedule={"refresh_every": 2})
    mask = sparsifier.masks()["weight"]
    for step in range(1, 17):
        weight, grad = torch.randn(16, 16) * mask, torch.randn(16, 16)
        model.weight.data.copy_(weight)
        optimizer.zero_grad()
        backward(model, grad)
        assert torch.equal(model.weight.grad, grad * mask)
        optimizer.state[model.weight]["momentum_buffer"] = torch.full((16, 16), 100.0)
        optimizer.step()
        before, fraction = mask, 0.15 * (1 + math.cos(math.pi * step / 12))
        if step % 2 == 0 and step < 12:
            mask = rigl_update(mask, weight, grad, fraction)
        assert torch.equal(sparsifier.masks()["weight"], mask) and mask.sum() == 64
        assert torch.equal(model.weight, weight * mask)  # what grew is zero
        assert torch.equal(optimizer.state[model.weight]["momentum_buffer"] == 0, mask & ~before)


def by_hand(model, optimizer, grad):
    model.weight.grad = grad.clone()


def accumulated(model, optimizer, grad):
    noise = 10 * torch.randn(16, 16)
    for part in (noise, grad, -noise):
        backward(model, part)


def after_a_discarded_pass(model, optimizer, grad):
    backward(model, 10 * torch.randn(16, 16))
    optimizer.zero_grad(set_to_none=False)
    backward(model, grad)


def clipped(model, optimizer, grad):
    backward(model, 1000 * grad)
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)


@pytest.mark.parametrize("loop", [by_hand, accumulated, after_a_discarded_pass, clipped])
def test_growth_sees_the_whole_steps_gradient_however_it_came(loop):
    model, optimizer, sparsifier = setup("rigl", schedule=schedules.Constant(refresh_every=1))
    mask, weight, grad = (
        sparsifier.masks()["weight"],
        model.weight.detach().clone(),
        torch.randn(16, 16),
    )
    loop(model, optimizer, grad)
    optimizer.step()
    assert torch.equal(sparsifier.masks()["weight"], rigl_update(mask, weight, grad, 0.3))


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_with_a_skipped_step_or_a_closure_changes_nothing(fused):
    results, x = [], torch.randn(8, 16)
    for mode in ("plain", "scaled", "closure"):
        torch.manual_seed(0)
        model = mlp(16, 16, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5, fused=fused)
        wb.sparsify(model, optimizer, "rigl", "unstructured", 0.75, total_steps=8)
        scaler = torch.amp.GradScaler("cpu", enabled=mode == "scaled")

        def closure(factor=1, model=model, optimizer=optimizer, scaler=scaler):
            optimizer.zero_grad()
            scaler.scale(factor * model(x).square().mean()).backward()

        for factor in (1, math.inf, 1, 1) if mode == "scaled" else (1, 1, 1):
            if mode == "closure":
                optimizer.step(closure)
            else:
                closure(factor), scaler.step(optimizer), scaler.update()
        results.append(model.state_dict())
    torch.testing.assert_close(results[1:], [results[0]] * 2)


def test_set_grows_uniformly_over_the_free_positions():
    start, grown = torch.arange(256).view(16, 16) < 40, torch.zeros(16, 16)
    for seed in range(150):
        options = {"sparsity": None, "masks": {"weight": start}, "seed": seed}
        model, optimizer, sparsifier = setup("set", **options)
        stay = highest(model.weight.abs(), 28)
        optimizer.step()
        mask = sparsifier.masks()["weight"]
        assert torch.equal(mask & start, stay) and mask.sum() == 40
        grown += mask
    expected = 150 * 12 / 216
    assert ((grown[~start] - expected).square() / expected).sum() < 215 + 4 * math.sqrt(2 * 215)


@pytest.mark.parametrize("name", ["set", "rigl"])
@pytest.mark.parametrize(
    ("pattern", "sparsity"),
    [("2:4", None), ("4:2:8", None), ("block:2x2", 0.75), ("fan_in", 0.75), ("channel", 0.5)],
)
def test_any_pattern_and_its_count_hold_through_every_update(name, pattern, sparsity):
    model, optimizer, sparsifier = setup(name, pattern, sparsity, lr=0.1)
    first = sparsifier.masks()["weight"]
    for _ in range(16):
        train(model, optimizer, 1, torch.randn(4, 16))
        mask = sparsifier.masks()["weight"]
        assert wb.check_mask(mask, pattern, sparsity) and mask.sum() == first.sum()
    assert not torch.equal(mask, first)


@pytest.mark.parametrize(
    ("min_salient", "last", "live"), [(0.3, False, 12), (0, False, 16), (0.3, True, 16)]
)
def test_srigl_removes_neurons_with_nothing_salient_and_shares_out_their_weights(
    min_salient, last, live
):
    model = nn.Sequential(nn.Linear(16, 16), *[] if last else [nn.Linear(16, 2)])
    method, schedule = methods.SRigL(min_salient=min_salient), schedules.Constant(refresh_every=1)
    options = {"model": model, "layers": "0", "schedule": schedule}
    _, optimizer, sparsifier = setup(method, "fan_in", 0.625, **options)
    before, grad = sparsifier.masks()["0.weight"], 1 + torch.rand(16, 16)
    model[0].weight.data = weight = (1 + torch.rand(16, 16)) * before
    weight[:4] *= 1e-3
    grad[:4] *= 1e-3
    stay = highest(weight, 96 - 28)
    backward(model[0], grad)
    optimizer.step()
    expected = torch.stack([highest(row, 96 // live) for row in grad.masked_fill(stay, math.inf)])
    expected[: 16 - live] = False
    assert torch.equal(sparsifier.masks()["0.weight"], expected)


def test_after_a_dense_warm_up_the_first_mask_is_by_magnitude():
    model, optimizer, sparsifier = setup("rigl", schedule={"warmup": 1})
    expected = highest(model.weight.abs(), 64)
    optimizer.step()
    assert torch.equal(sparsifier.masks()["weight"], expected)


@pytest.mark.parametrize(
    "grow", ["saliency", lambda weight, grad: -grad, lambda grad: -grad, lambda w, g: -g]
)
def test_the_parts_can_be_replaced(grow):
    method = methods.RigL(0.25, drop=torch.neg, grow=grow)
    model, optimizer, sparsifier = setup(method, schedule=schedules.Constant(refresh_every=1))
    mask, weight, grad = (
        sparsifier.masks()["weight"],
        copy.deepcopy(model.weight.data),
        torch.randn(16, 16),
    )
    backward(model, grad)
    optimizer.step()
    stay = highest((-weight).masked_fill(~mask, -math.inf), 48)
    growth = (weight * grad).abs() if grow == "saliency" else -grad
    assert torch.equal(
        sparsifier.masks()["weight"], highest(growth.masked_fill(stay, math.inf), 64)
    )


def moves(sparsifier, model, optimizer, steps):
    """Which of the next steps change the mask."""
    masks = [sparsifier.masks()["weight"]]
    for _ in range(steps):
        optimizer.zero_grad()
        backward(model, torch.randn(16, 16))
        optimizer.step()
        masks.append(sparsifier.masks()["weight"])
    return [step for step in range(1, steps + 1) if not torch.equal(*masks[step - 1 : step + 1])]


@pytest.mark.parametrize(("total", "every"), [(8, 1), (40, 4), (1200, 100), (50_000, 150)])
def test_by_default_what_has_grown_gets_time_to_learn(total, every):
    model, optimizer, sparsifier = setup("rigl", total_steps=total)
    assert moves(sparsifier, model, optimizer, 2 * every) == [every, 2 * every]


def test_a_state_from_before_that_floor_keeps_its_interval():
    old = setup("rigl", total_steps=1200, schedule={"refresh_every": 0.003})[2].state_dict()
    del old["floored_interval"]
    for _ in range(2):  # and so does the state that is saved next
        model, optimizer, sparsifier = setup("rigl", total_steps=1200)
        sparsifier.load_state_dict(old)
        old = sparsifier.state_dict()
        assert moves(sparsifier, model, optimizer, 9) == [4, 8]
