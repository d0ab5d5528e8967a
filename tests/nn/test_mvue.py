import copy

import pytest
import torch
from torch import nn

import workbench as wb
from tests.oracles import integers, mlp, train
from workbench import backends
from workbench.backends.mvue import draws_for, estimate
from workbench.sparsity.methods import BY_NAME

DRAWS = 3000  # evenly spaced, so a mean over them is an integral


@pytest.mark.parametrize(
    ("group", "variance"),
    [
        ((1, 2, 3, 4), 10**2 / 2 - 30),
        ((-1, 1, 1, -1), 4),
        ((1, -20, 2, 0), 4),  # the largest always stays, and the rest share one place
        ((1, 2, 1e30, 0), 4),
        ((0, 3, 0, -5), 0),
        ((0, 0, 7, 0), 0),
        ((0, 0, 0, 0), 0),
    ],
)
def test_it_is_unbiased_with_the_least_variance(group, variance):
    group = torch.tensor(group, dtype=torch.float32).view(1, 4, 1)
    draws = (torch.arange(DRAWS).view(-1, 1, 1) + 0.5) / DRAWS
    errors = (estimates := estimate(group.expand(DRAWS, 4, 1), draws)).double() - group
    assert (estimates.count_nonzero(1) == min(2, group.count_nonzero())).all()
    assert errors.mean(0).abs().max() < 1e-9
    assert errors.square().sum(1).mean() == pytest.approx(variance)


def test_an_overflow_stays_visible():
    groups = torch.tensor([[1, torch.inf, 2, 3], [1, 2, torch.nan, 3]])[..., None]
    assert not estimate(groups, torch.rand(2, 1, 1)).isfinite().all(1).any()


def with_mvue(model, name="ste", **options):
    optimizer = torch.optim.Adam(model.parameters())
    options |= {"schedule": {"warmup": 0}, "total_steps": 2}
    wb.sparsify(model, optimizer, BY_NAME[name](mvue=True), **options)
    return optimizer


@pytest.mark.parametrize("name", ["ste", "sr_ste", "s_ste", "step", "decaying", "bi_mask", "slope"])
def test_every_nm_method_takes_it(name):
    model = nn.Linear(8, 8)
    train(model, with_mvue(model, name), 2, torch.randn(4, 8))
    model.zero_grad()
    model(torch.eye(8)).sum().backward()  # so that the weight's gradient is dY^T
    assert wb.check_mask(model.weight.grad, "2:4") and model.weight.grad.unique().tolist() == [0, 2]


@pytest.mark.parametrize(
    ("make", "shape"),
    [(lambda: nn.Linear(8, 4), (3, 3, 8)), (lambda: nn.Conv1d(4, 4, 2), (3, 4, 4))],
)
def test_only_the_weight_gradient_is_estimated_and_its_mean_is_the_true_one(make, shape):
    model, x = make(), integers(*shape).requires_grad_()
    twin = copy.deepcopy(model)
    with_mvue(model, backend="cpu")
    twin.load_state_dict(model.state_dict())
    dy = integers(*twin(x).shape)
    dx, dweight, dbias = torch.autograd.grad(twin(x), [x, *twin.parameters()], dy)
    tries = [torch.autograd.grad(model(x), [x, *model.parameters()], dy) for _ in range(400)]
    torch.testing.assert_close(tries[0][::2], (dx, dbias))
    estimates = torch.stack([each[1] for each in tries])
    assert estimates.std(0).median() > 0
    assert ((estimates.mean(0) - dweight).abs() <= 4 * estimates.std(0) / 20).all()


def trained(wrap=lambda model: model, autocast=False, **options):
    torch.manual_seed(0)
    model = mlp(16, 16, 8)
    optimizer = with_mvue(model, "bi_mask", **options)
    forward, x = wrap(model), torch.randn(10, 16)
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            loss = forward(x).float().square().mean()
        loss.backward()
        optimizer.step()
    return model[0].weight.grad


def test_the_back_end_and_the_compiler_change_nothing_and_the_seed_does():
    expected = trained(backend="masked")
    torch.testing.assert_close(trained(backend="cpu"), expected)
    with torch._dynamo.config.patch(error_on_recompile=True):
        torch.compiler.reset()
        compiled = trained(
            lambda m: torch.compile(m, backend="aot_eager", fullgraph=True), backend="cpu"
        )
    torch.testing.assert_close(compiled, expected)
    assert not torch.allclose(trained(seed=1), expected, atol=1e-4)


def test_under_autocast():
    grad = trained(autocast=True, backend="cpu")
    assert grad.dtype == torch.float32
    assert torch.cosine_similarity(grad.flatten(), trained().flatten(), 0) > 0.95


def test_the_weight_gradient_is_a_sparse_product_over_the_tokens(monkeypatch):
    kernels, packed = backends.load_cpu().kernels, []
    pack = kernels.pack
    monkeypatch.setattr(kernels, "pack", lambda w, *rest: packed.append(w) or pack(w, *rest))
    model = nn.Linear(12, 8)
    train(model, with_mvue(model, backend="cpu"), 1, torch.randn(20, 12))
    assert packed[-1].shape == (8, 20) and wb.check_mask(packed[-1], "2:4")


def test_the_draws_are_uniform_and_no_two_are_correlated():
    draws = [draws_for(torch.empty(12, 3), torch.tensor(seed)).flatten() for seed in range(4000)]
    quarters = nn.functional.one_hot((torch.stack(draws) * 4).long(), 4).flatten(1).float()
    together = (quarters.T @ quarters / len(draws)).view(9, 4, 9, 4).transpose(1, 2)
    assert (together[~torch.eye(9, dtype=torch.bool)] - 1 / 16).abs().max() < 0.02


def test_a_second_derivative_and_torch_func():
    model, x = nn.Linear(8, 8), torch.randn(4, 8, requires_grad=True)
    with_mvue(model, backend="cpu")
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    assert torch.equal(torch.autograd.grad(slope.sum(), model.weight)[0], torch.full((8, 8), 4.0))
    with pytest.raises(wb.InputError, match="cannot follow this method's backward pass"):
        torch.func.grad(lambda x: model(x).sum())(x)
