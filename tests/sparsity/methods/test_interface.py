"""The public method interface, against closed forms and plain autograd."""

import collections
import copy
import importlib.util
import inspect
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import workbench as wb
from tests.oracles import greedy_mask, integers, mlp
from tests.sparsity.methods import test_every_method as every
from workbench.methods import Backward, Method, Reweighted
from workbench.sparsity.methods import BY_NAME

LAYERS = {
    "linear": (lambda: nn.Linear(8, 8, bias=False), (5, 8)),
    "convolution": (lambda: nn.Conv1d(8, 8, 3, groups=2, bias=False), (2, 8, 6)),
}


def method_with(straight_through=False, **hooks):
    return type("Mine", (Method,), {"straight_through": straight_through, **hooks})()


def started(method, kind="linear", pattern="2:4", optimizer=torch.optim.SGD, **options):
    make, shape = LAYERS[kind]
    model = make()
    optimizer = optimizer(model.parameters(), lr=0.5, fused=True)
    return model, optimizer, wb.sparsify(model, optimizer, method, pattern, **options), shape


def step_with(model, optimizer, grad, scale=1.0):
    """One step on a loss whose gradient is `grad`, under a GradScaler."""
    scaler = torch.GradScaler("cpu", init_scale=scale)
    optimizer.zero_grad()
    scaler.scale((model.weight * grad).sum()).backward()
    scaler.step(optimizer)


def copy_of(cls, monkeypatch, old="", new=""):
    source = Path(inspect.getfile(cls)).read_text()
    assert old in source
    Path("mine.py").write_text(source.replace(old, new))
    spec = importlib.util.spec_from_file_location("mine", "mine.py")
    monkeypatch.setitem(sys.modules, "mine", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return getattr(module, cls.__name__)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen[func] += 1
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("name", every.NAMES)
def test_a_copy_of_a_methods_file_does_the_same_work(name, monkeypatch):
    original, results = every.QUICKER.get(name) or BY_NAME[name](), []
    every.setup(name, steps=12)[-1]()  # which fills the caches that the two share
    for cls in (type(original), copy_of(type(original), monkeypatch)):
        monkeypatch.setitem(every.QUICKER, name, cls(**vars(original)))
        model, _, _, run = every.setup(name)
        with Operators() as operators:
            run()
        results.append((model.state_dict(), operators.seen))
    assert cls.__module__ == "mine"
    torch.testing.assert_close(results[0][0], results[1][0], rtol=0, atol=0)
    assert results[0][1] == results[1][1]


def test_a_line_changed_in_a_copy_takes_effect(monkeypatch):
    smallest = "Traits(score=lambda weight: -weight.abs(),"
    cls = copy_of(wb.methods.SRSTE, monkeypatch, "Traits(score=self.score,", smallest)
    model, optimizer, sparsifier, _ = started(cls())
    step_with(model, optimizer, torch.randn(8, 8))
    expected = greedy_mask(-sparsifier.latent()["weight"].abs())
    assert torch.equal(sparsifier.masks()["weight"], expected)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("straight_through", [False, True])
def test_a_penalty_and_a_new_gradient_reach_the_optimizer_at_its_scale(kind, straight_through):
    def before_step(self, layer):
        layer.penalize(lambda weight: weight.pow(3).sum())
        layer.set_grad(2 * layer.grad)

    method = method_with(straight_through, before_step=before_step)
    model, optimizer, sparsifier, _ = started(method, kind, schedule={"refresh_every": 9})
    latent, mask = sparsifier.latent()["weight"], sparsifier.masks()["weight"]
    step_with(model, optimizer, grad := torch.randn_like(latent), scale=64.0)
    expected = (latent - (grad + 3 * latent**2)) * (1 if straight_through else mask)
    torch.testing.assert_close(sparsifier.latent()["weight"], expected)
    assert straight_through or not model.weight.grad[~mask].any()


@pytest.mark.parametrize("soft", [False, True])
def test_pruned_weights_decay_whatever_the_effective_weight(soft):
    hooks = {"effective": lambda self, layer: layer.soft_threshold()} if soft else {}
    method = method_with(True, before_step=lambda self, layer: layer.decay_pruned(0.25), **hooks)
    model, optimizer, sparsifier, _ = started(method)
    latent, mask = sparsifier.latent()["weight"], sparsifier.masks()["weight"]
    step_with(model, optimizer, torch.zeros(8, 8), scale=64.0)
    torch.testing.assert_close(sparsifier.latent()["weight"], latent * (1 - 0.125 * ~mask))


def test_learned_scores_follow_stock_adam_and_resume():
    def before_step(self, layer):
        layer.state.setdefault("scores", torch.zeros(layer.shape))
        layer.learn("scores", layer.grad, lr=0.1)

    method, stock = method_with(True, before_step=before_step), nn.Parameter(torch.zeros(8, 8))
    adam, state = torch.optim.Adam([stock], lr=0.1), None
    for grad in torch.randn(3, 8, 8):
        model, optimizer, sparsifier, _ = started(method)
        if state:
            sparsifier.load_state_dict(state)
        step_with(model, optimizer, grad, scale=8.0)
        state, stock.grad = sparsifier.state_dict(), grad
        adam.step()
    torch.testing.assert_close(state["layers"]["weight"]["method"]["scores"], stock.detach())


def test_nothing_is_learned_from_a_step_that_overflows():
    def before_step(self, layer):
        layer.learn("level", layer.grad.sum(), lr=0.1)

    def setup(self, layers):
        layers[0].state["level"] = torch.zeros(())

    model, optimizer, sparsifier, _ = started(method_with(before_step=before_step, setup=setup))
    sparsifier._count_skipped_steps()
    step_with(model, optimizer, torch.full((8, 8), torch.inf))
    assert sparsifier.state_dict()["layers"]["weight"]["method"] == {"level": 0}


@pytest.mark.parametrize("backend", ["cpu", "masked"])
@pytest.mark.parametrize("kind", LAYERS)
def test_the_input_gradient_sees_only_the_backward_mask(kind, backend):
    method = method_with(backward=lambda self, layer: Backward(mask=layer.weight > 0))
    model, _, _, shape = started(method, kind, backend=backend)
    stock, x = LAYERS[kind][0](), torch.randn(shape, requires_grad=True)
    stock.weight.data = model.weight.detach().relu()
    ours, expected = (torch.autograd.grad(own(x).sum(), x) for own in (model, stock))
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize("kind", LAYERS)
def test_the_optimizers_state_is_read_and_written_in_the_layers_shape(kind):
    def after_step(self, layer):
        assert layer.optimizer_state("step") == 1 and layer.optimizer_state("other") is None
        layer.set_optimizer_state("exp_avg", layer.optimizer_state("exp_avg") * layer.mask)

    method = method_with(True, after_step=after_step)
    model, optimizer, sparsifier, _ = started(method, kind, optimizer=torch.optim.Adam)
    mask = sparsifier.masks()["weight"]
    step_with(model, optimizer, grad := torch.randn_like(model.weight))
    torch.testing.assert_close(optimizer.state[model.weight]["exp_avg"], 0.1 * grad * mask)


@pytest.mark.parametrize("hook", ["after_step", "observe", "backward", "needs_grad"])
@pytest.mark.parametrize("straight_through", [False, True])
def test_a_weight_set_in_any_hook_is_masked_before_the_next_pass(hook, straight_through):
    values = integers(8, 8)
    method = method_with(straight_through, **{hook: lambda self, layer: layer.set_weight(values)})
    model, optimizer, sparsifier, _ = started(method, schedule={"refresh_every": 9})
    step_with(model, optimizer, torch.randn(8, 8))
    assert torch.equal(model.weight, values * sparsifier.masks()["weight"])


def test_drop_and_grow_keep_blocks_whole():
    def update(self, layer):
        rising = torch.arange(64.0).view(8, 8)
        kept = layer.drop(layer.choose(rising), rising, 0.5)
        return layer.grow(kept, -rising, count=48)

    mask = started(method_with(update=update), pattern="block:4x4", sparsity=0.5)[2].masks()
    assert mask["weight"][::4, ::4].tolist() == [[True, True], [False, True]]
    assert wb.check_mask(mask["weight"], "block:4x4")


def test_infinite_scores_grow_no_block_in_place_of_one_that_stays():
    def update(self, layer):
        last = torch.zeros(8, 8, dtype=torch.bool)
        last[4:, 4:] = True
        return layer.grow(last, torch.full((8, 8), torch.inf), count=32)

    mask = started(method_with(update=update), pattern="block:4x4", sparsity=0.5)[2].masks()
    assert mask["weight"][::4, ::4].tolist() == [[True, False], [False, True]]


def test_the_gradient_and_its_hessian_product_are_autograds():
    model, batch, found = nn.Conv1d(4, 4, 2, bias=False), torch.randn(3, 4, 5), []
    stock = copy.deepcopy(model)

    def update_all(self, layers):
        first = layers.take_gradient()
        found.extend(map(layers[0].to_parameter, [*first, *layers.take_gradient(along=first)]))
        return Method.update_all(self, layers)

    def loss_fn(model, batch):
        return model(batch).pow(4).sum()

    wb.sparsify(model, None, method_with(update_all=update_all), calibration=batch, loss_fn=loss_fn)
    (grad,) = torch.autograd.grad(loss_fn(stock, batch), stock.weight, create_graph=True)
    torch.testing.assert_close(found, [grad, *torch.autograd.grad(grad, stock.weight, grad)])


def first_only(self, layers):
    return [(layers[0], self.update(layers[0]))]


def with_flat_values(self, layers):
    return [(layer, Reweighted(self.update(layer), layer.weight.flatten())) for layer in layers]


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"update_all": first_only}, "gave no first mask for 2.weight"),
        ({"update_all": with_flat_values}, r"new weight of 0.weight must be a \(8, 8\)"),
        ({"update": lambda self, layer: layer.set_grad(layer.weight)}, "only in a method's before"),
        ({"setup": lambda self, layers: layers.take_gradient()}, "needs calibration"),
        ({"setup": lambda self, layers: layers.require_data("los")}, "Did you mean 'loss'"),
        ({"update": lambda self, x: x.set_optimizer_state("m", x.weight)}, "has no 'm'"),
    ],
)
def test_a_misuse_is_named_and_changes_nothing(hooks, message):
    model = mlp(8, 8, 8)
    with pytest.raises(wb.InputError, match=message):
        wb.sparsify(model, method=method_with(**hooks))
    assert model[0].weight.all()


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"backward": lambda self, layer: layer.mask}, "a Backward or None, not Tensor"),
        ({"backward": lambda self, layer: Backward(prune_outputs=True)}, "needs an N:M pattern"),
        ({"effective": lambda self, layer: layer.weight[0]}, "effective weight of weight must be"),
    ],
)
def test_a_wrong_answer_is_named(hooks, message):
    with pytest.raises(wb.InputError, match=message):
        started(method_with(True, **hooks), pattern="unstructured", sparsity=0.5)


def test_a_subclass_of_a_built_in_method_has_every_mask_checked():
    class Careless(wb.methods.STE):
        def update(self, layer):
            return super().update(layer) | (not layer.first)

    model, optimizer, _, _ = started(Careless())
    with pytest.raises(wb.InputError, match="does not obey pattern '2:4'"):
        step_with(model, optimizer, torch.randn(8, 8))
    assert wb.check_mask(model.weight)


def test_an_adapter_resumes_from_the_keys_that_the_first_release_stored(monkeypatch):
    monkeypatch.setitem(every.QUICKER, "slope", wb.methods.SLoPe(2, adapter_steps=6))
    *first, run_first = every.setup("slope")
    run_first(0, 9)
    states = copy.deepcopy([part.state_dict() for part in first])
    for layer in states[2]["layers"].values():
        *layer["method"]["moments"], layer["method"]["steps"] = layer["method"].pop("adapter.adam")
    *second, run_second = every.setup("slope")
    for part, state in zip(second, states, strict=True):
        part.load_state_dict(state)
    run_first(9), run_second(9)
    torch.testing.assert_close(first[0].state_dict(), second[0].state_dict(), rtol=0, atol=0)
