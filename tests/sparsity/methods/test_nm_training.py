"""s_ste, step, decaying, bi_mask and slope, against closed forms and stock torch."""

import copy
import math

import pytest
import torch
from torch import nn

import workbench as wb
from tests.oracles import greedy_mask, magnitude_mask, train

methods = wb.methods


def setup(method, weight=None, make=torch.optim.SGD, lr=1.0, **options):
    weight = torch.randn(16, 16) if weight is None else weight
    model = nn.Linear(*weight.shape[::-1], bias=False)
    model.weight.data = weight.clone()
    optimizer = make(model.parameters(), lr=lr)
    return model, optimizer, wb.sparsify(model, optimizer, method, **options)


def push(model, optimizer, grad):
    model.weight.grad = grad.clone()
    optimizer.step()


def soft(weight):
    groups = weight.view(-1, 4)
    third = groups.abs().sort(descending=True).values[:, 2:3]
    return (groups.sign() * (groups.abs() - third).clamp(min=0)).view_as(weight)


def test_s_ste_on_eight_numbers():
    model, _, _ = setup("s_ste", torch.tensor([[1.0, -2, 3, -4, 5, -5, 5, 5]]))
    beta = (3 * 1 + 4 * 2) / (1 + 4)
    torch.testing.assert_close(model.weight[0], beta * torch.tensor([0, 0, 1, -2, 0, 0, 0, 0]))


def test_s_ste_freezes_its_scale_and_passes_the_gradient_straight_through():
    weight, grad = torch.randn(2, 256, 256)
    model, optimizer, sparsifier = setup("s_ste", weight)
    beta = (weight * soft(weight)).sum() / soft(weight).square().sum()
    assert beta == pytest.approx(1.485, abs=0.01)
    for step in (1, 2):
        push(model, optimizer, grad)
        weight = weight - grad
        assert torch.equal(sparsifier.latent()["weight"], weight), step
        torch.testing.assert_close(model.weight, beta * soft(weight))
    kept = weight[magnitude_mask(weight, "2:4")].square().sum() / weight.square().sum()
    assert sparsifier.stats()["mask/kept_energy"] == pytest.approx(float(kept), rel=1e-5)


def test_a_soft_weight_keeps_an_edit_and_gives_its_latent_to_the_next_call():
    weight = torch.randn(16, 16)
    model, optimizer, _ = setup("s_ste", weight)
    model.weight.data[0, 0] = weight[0, 0] = 7.0
    assert torch.equal(wb.sparsify(model, optimizer, "ste").latent()["weight"], weight)


@pytest.mark.parametrize(
    ("shape", "delta"),
    [("linear", lambda done: 1 - done), ("exponential", lambda done: 1e-3**done)],
)
def test_decaying(shape, delta):
    weight, grad = torch.randn(2, 16, 16)
    method = methods.Decaying(shape, duration=0.5)
    model, optimizer, sparsifier = setup(method, weight, total_steps=8, backend="cpu")
    for step in range(7):
        factor = delta(step / 4) if step < 4 else 0
        mask = magnitude_mask(weight, "2:4")
        torch.testing.assert_close(model.weight, weight * (mask + factor * ~mask))
        assert sparsifier.report()["weight"].backend == ("masked" if factor else "cpu")
        push(model, optimizer, grad)
        weight = weight - grad


def test_finalize_hardens_a_mask_that_is_still_fading():
    weight = torch.randn(16, 16)
    model = setup("decaying", weight, total_steps=8)[2].finalize()
    assert torch.equal(model.weight, weight * magnitude_mask(weight, "2:4"))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_step_is_adam_and_then_ste_on_a_frozen_moment(kind, fused):
    def make(parameters, lr):
        return kind(parameters, lr, betas=(0.8, 0.9), weight_decay=0.1, fused=fused)

    grads, weight = torch.randn(10, 16, 16), torch.randn(16, 16)
    model, optimizer, sparsifier = setup("step", weight, make, 0.1, total_steps=10)
    twin, theirs, _ = setup("dense", weight, make, 0.1)
    for grad in grads[:5]:
        assert torch.equal(model.weight, twin.weight)
        push(model, optimizer, grad), push(twin, theirs, grad)
    weight, state = twin.weight.detach(), theirs.state[twin.weight]
    moment, frozen = state["exp_avg"], state["exp_avg_sq"]
    for step, grad in enumerate(grads[5:], 6):
        push(model, optimizer, grad)
        decoupled = kind is torch.optim.AdamW
        moment = 0.8 * moment + 0.2 * (grad if decoupled else grad + 0.1 * weight)
        change = moment / (1 - 0.8**step) / (frozen / (1 - 0.9**5) + 1e-8).sqrt()
        weight = weight * (0.99 if decoupled else 1) - 0.1 * change
        torch.testing.assert_close(sparsifier.latent()["weight"], weight)
        torch.testing.assert_close(model.weight, weight * magnitude_mask(weight, "2:4"))
        assert torch.equal(optimizer.state[model.weight]["exp_avg_sq"], frozen)


def test_step_switches_once_the_moment_has_settled():
    def make(parameters, lr):
        return torch.optim.Adam(parameters, lr, betas=(0.9, 0.5))

    model, optimizer, _ = setup("step", make=make, lr=1e-3, total_steps=100)
    steps = 0
    while model.weight.all():
        push(model, optimizer, torch.full((16, 16), 0.1))
        steps += 1
    # v changes by 0.01 / 2^t at step t, and the window is 2 steps.
    assert steps == math.ceil(math.log2(1.5 * 0.01 / 1e-8))


def test_step_needs_adam():
    with pytest.raises(wb.InputError, match="Adam or AdamW .* SGD"):
        setup("step", total_steps=10)


def backward_weight(model):
    """The matrix that the input gradient was multiplied by."""
    x = torch.randn(model.out_features, model.in_features, requires_grad=True)
    model.zero_grad()
    identity = torch.eye(model.in_features, requires_grad=True)
    assert torch.equal(model(identity), model.weight.T)  # in whatever order the sums are made
    model(x).backward(torch.eye(model.out_features))
    return x.grad, x.detach()


@pytest.mark.parametrize("backend", ["cpu", "masked"])
def test_bi_mask(backend):
    weight, kept = torch.randn(18, 24), []
    for candidates in (0, 30):
        method = methods.BiMask(candidates=candidates)
        model, optimizer, sparsifier = setup(method, weight, lr=0.1, backend=backend)
        for _ in range(2):
            order = sparsifier.state_dict()["layers"]["weight"]["method"]["order"]
            seen, x = backward_weight(model)
            ordered = model.weight.detach()[order]
            assert torch.equal(seen[order], ordered * greedy_mask(ordered.T.abs()).T)
            assert torch.equal(model.weight.grad, x)  # dense
            kept.append(seen.count_nonzero())
            optimizer.step()
    assert kept[2] > kept[0]


@pytest.mark.parametrize("method", ["bi_mask", "slope"])
def test_a_transposable_mask_has_the_exact_input_gradient(method):
    model, _, _ = setup(method, pattern="2:4t")
    assert torch.equal(backward_weight(model)[0], model.weight)


@pytest.mark.parametrize(("pattern", "extra"), [("2:4", 0.09375), ("1:2", 0.125)])
def test_slope_prunes_a_fixed_random_mask_again(pattern, extra):
    model, optimizer, sparsifier = setup("slope", torch.randn(256, 256), pattern=pattern)
    mask = sparsifier.masks()["weight"]
    for _ in range(2):
        seen, x = backward_weight(model)
        assert wb.check_mask(seen.T, pattern) and torch.equal(seen, model.weight * (seen != 0))
        assert (mask.sum() - seen.count_nonzero()) / 256**2 == pytest.approx(extra, abs=0.003)
        assert torch.equal(model.weight.grad, x * mask)
        optimizer.step()
    assert torch.equal(model.weight != 0, mask)


def test_slopes_adapter_trains_as_a_separate_low_rank_pair_would():
    method, x = methods.SLoPe(adapter_rank=2, adapter_steps=4), torch.randn(8, 16)
    model, optimizer, sparsifier = setup(method, lr=0.1, total_steps=6)
    mask = sparsifier.masks()["weight"]
    train(model, optimizer, 2, x)
    assert torch.equal(model.weight != 0, mask)
    weight = model.weight.detach().clone().requires_grad_()
    train(model, optimizer, 1, x)
    # L starts at zero, so the first step leaves R as it was drawn.
    right = sparsifier.state_dict()["layers"]["weight"]["method"]["adapter"][1].requires_grad_()
    left = torch.zeros(16, 2, requires_grad=True)
    train(model, optimizer, 3, x)
    theirs = torch.optim.SGD([weight], 0.1), torch.optim.Adam([left, right], 0.1)
    for _ in range(4):
        (x @ (weight * mask + left @ right).T).square().mean().backward()
        for each in theirs:
            each.step(), each.zero_grad()
    torch.testing.assert_close(model.weight, weight + left @ right)
    torch.testing.assert_close(sparsifier.latent()["weight"], weight)
    assert "adapter" in sparsifier.report()["weight"].note


@pytest.mark.parametrize(
    "options",
    [
        {"padding": "same", "padding_mode": "circular", "kernel_size": (2, 3)},
        {"padding": 1, "stride": 2, "dilation": 2, "groups": 2, "kernel_size": 3},
    ],
)
@pytest.mark.parametrize("batch", [(), (3,)])
def test_a_convolution_takes_the_second_mask(options, batch):
    model = nn.Conv2d(8, 8, **options)
    twin = copy.deepcopy(model)
    wb.sparsify(model, torch.optim.SGD(model.parameters()), methods.BiMask(candidates=0))
    x = torch.randn(*batch, 8, 7, 7, requires_grad=True)
    twin.load_state_dict(model.state_dict())
    y, expected = model(x), twin(x)
    dy = torch.randn_like(y)
    ours = torch.autograd.grad(y, [x, *model.parameters()], dy)
    torch.testing.assert_close(
        (y, ours[1:]), (expected, torch.autograd.grad(expected, [*twin.parameters()], dy))
    )
    along_outputs = twin.weight.data.movedim(0, -1).unflatten(-1, (-1, 4))
    along_outputs.scatter_(-1, along_outputs.abs().argsort()[..., :2], 0)
    torch.testing.assert_close(ours[0], torch.autograd.grad(twin(x), x, dy)[0])


def test_a_layer_that_no_backward_rule_reaches_is_named():
    model = nn.GRU(8, 8)
    with pytest.warns(wb.WorkbenchWarning, match="keep the exact one: weight_ih_l0, weight_hh_l0"):
        sparsifier = wb.sparsify(model, torch.optim.SGD(model.parameters()), "bi_mask")
    assert "exact backward pass" in sparsifier.report()["weight_ih_l0"].note
