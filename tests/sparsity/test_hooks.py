"""The traps in the optimizer hooks. Each run is compared with the plain loop that it stands for."""

import gc

import pytest
import torch
from torch import nn

import workbench as wb
from tests.oracles import mlp, pruned, train

X = torch.linspace(-2, 2, 64).sin().view(8, 8)


def setup(make=torch.optim.SGD, method=None, backend="cpu", **options):
    torch.manual_seed(0)
    model = mlp(8, 12, 4)
    optimizer = make(model.parameters(), lr=0.5, **options)
    method = method or wb.methods.SRSTE(decay=0.1)
    return model, optimizer, wb.sparsify(model, optimizer, method, "2:4t", backend=backend)


def plain(steps, **options):
    model, optimizer, sparsifier = setup(**options)
    train(model, optimizer, steps, X)
    return sparsifier.state_dict()["layers"]


def assert_same(sparsifier, expected):
    for name, state in sparsifier.state_dict()["layers"].items():
        assert state["step"] == expected[name]["step"]
        torch.testing.assert_close(state["latent"], expected[name]["latent"])


def closure_for(model, optimizer):
    def closure():
        assert wb.check_mask(model[0].weight, "2:4t")
        optimizer.zero_grad()
        loss = model(X).square().mean()
        loss.backward()
        return loss

    return closure


@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_closure_sees_the_sparse_weights(by_keyword):
    model, optimizer, sparsifier = setup()
    closure = closure_for(model, optimizer)
    for _ in range(4):
        optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)
    assert_same(sparsifier, plain(4))


@pytest.mark.parametrize("method", ["magnitude", "ste"])
def test_lbfgs_evaluates_many_times_in_a_step(method):
    model, optimizer, _ = setup(torch.optim.LBFGS, method, line_search_fn="strong_wolfe")
    before = optimizer.step(closure_for(model, optimizer))
    assert model(X).square().mean() < before / 4
    assert wb.check_mask(model[0].weight, "2:4t")


class Aliasing(torch.optim.Optimizer):
    """SGD through views that it took at the start, as a sharding or a flattening optimizer does."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.views = {p: p.data for p in self.param_groups[0]["params"]}

    def step(self):
        for parameter, view in self.views.items():
            if parameter.grad is not None:
                view.add_(parameter.grad, alpha=-self.defaults["lr"])


def test_an_optimizer_that_keeps_views_of_the_weights_trains_alike():
    model, optimizer, sparsifier = setup(Aliasing)
    train(model, optimizer, 4, X)
    assert_same(sparsifier, plain(4))


@pytest.mark.parametrize("method", ["sr_ste", "s_ste", "decaying"])
def test_a_view_of_a_weight_follows_it_to_the_end(method):
    model = mlp(8, 12, 4)
    optimizer, views = torch.optim.Adam(model.parameters(), 0.1), model.state_dict()
    schedule = wb.schedules.Constant(refresh_every=1, dense_finish=2)
    sparsifier = wb.sparsify(model, optimizer, method, schedule=schedule, total_steps=6)
    for _ in range(6):
        train(model, optimizer, 1, X)
        torch.testing.assert_close(views, model.state_dict(), atol=0, rtol=0)
    assert sparsifier.finalize()[0].weight.data_ptr() == views["0.weight"].data_ptr()
    assert views["0.weight"].all()


@pytest.mark.parametrize("make", [torch.optim.SGD, Aliasing])
@pytest.mark.parametrize("backend", ["cpu", "masked"])
def test_edits_between_steps_are_kept(backend, make):
    model, optimizer, sparsifier = setup(make, "ste", backend)
    expected, mask = sparsifier.latent()["0.weight"], sparsifier.masks()["0.weight"]
    for place in (mask.nonzero()[0].tolist(), (~mask).nonzero()[0].tolist()):
        model[0].weight.data[*place] = expected[*place] = 5.0
    optimizer.step()  # with no gradient
    assert torch.equal(sparsifier.latent()["0.weight"], expected)
    assert torch.equal(model[0].weight, pruned(expected))


@pytest.mark.parametrize("sparse", [False, True])
def test_loaded_weights_displace_the_latent_ones(sparse):
    model, optimizer, sparsifier = setup(method="ste")
    train(model, optimizer, 2, X)
    loaded = mlp(8, 12, 4).state_dict()
    if sparse:  # its zeros look just like the ones that we wrote
        loaded["0.weight"] *= sparsifier.masks()["0.weight"]
    model.load_state_dict(loaded)
    optimizer.zero_grad()
    optimizer.step()
    assert torch.equal(sparsifier.latent()["0.weight"], loaded["0.weight"])
    assert torch.equal(model[0].weight, pruned(loaded["0.weight"]))


def test_loading_another_sparse_model_under_a_fixed_mask_is_announced():
    model, optimizer, _ = setup(method="magnitude")
    model.load_state_dict(wb.sparsify(mlp(8, 12, 4), pattern="2:4t").finalize().state_dict())
    with pytest.warns(wb.WorkbenchWarning, match="not under the mask being held"):
        optimizer.step()


class Subclass(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


def test_super_step_counts_once():
    expected = plain(3)  # which also has torch wrap the base class's step
    model, optimizer, sparsifier = setup(Subclass)
    train(model, optimizer, 3, X)
    assert_same(sparsifier, expected)


def test_a_step_that_throws_leaves_the_hooks_working():
    model, optimizer, sparsifier = setup()
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    train(model, optimizer, 3, X)
    assert_same(sparsifier, plain(3))


@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_skips_and_scales(fused, unscale_first):
    model, optimizer, sparsifier = setup(fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for overflow in (False, True, False, False):
        optimizer.zero_grad()
        scaler.scale(model(X).square().mean() * (torch.inf if overflow else 1)).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        assert wb.check_mask(model[0].weight, "2:4t")
    assert_same(sparsifier, plain(3))


def test_accumulation_adds_the_decay_once():
    model, optimizer, sparsifier = setup()
    for _ in range(3):
        optimizer.zero_grad()
        for part in X.chunk(4):
            (model(part).square().mean() / 4).backward()
        optimizer.step()
    assert_same(sparsifier, plain(3))


def test_each_layer_follows_its_own_optimizer():
    torch.manual_seed(0)
    model = mlp(8, 12, 4)
    optimizers = [torch.optim.SGD(layer.parameters(), lr=0.5) for layer in model[::2]]
    sparsifier = wb.sparsify(model, optimizers, wb.methods.SRSTE(0.1), "2:4t")
    for _ in range(3):
        model.zero_grad()
        model(X).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
    assert_same(sparsifier, plain(3))


def test_a_rate_scheduler_made_before_or_after():
    model = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    before = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    wb.sparsify(model, optimizer, "ste")
    after = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    train(model, optimizer, 2, X)
    before.step(), after.step()
    assert wb.check_mask(model.weight, "2:4")


def test_the_mask_holds_though_the_sparsifier_is_dropped():
    model, optimizer = setup(method="magnitude")[:2]
    gc.collect()
    train(model, optimizer, 2, X)
    assert wb.check_mask(model[0].weight, "2:4t") and wb.check_mask(model[0].weight.grad, "2:4t")


def test_an_optimizer_that_was_not_given_is_announced():
    model, _, _ = setup()
    with pytest.warns(wb.WorkbenchWarning, match="Adam that wb.sparsify was not given"):
        train(model, torch.optim.Adam(model.parameters()), 1, X)


def test_a_replaced_parameter_is_an_error():
    model, optimizer, _ = setup()
    model[0].weight = nn.Parameter(torch.randn(12, 8))
    with pytest.raises(wb.TrainingError, match="0.weight was replaced"):
        train(model, optimizer, 1, X)
