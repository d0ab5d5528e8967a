"""How channels are chosen, what happens around the model, and what is refused."""

import copy
import functools
import io
import json

import pytest
import torch
from torch import nn

import workbench as wb
from tests.surgery.nets import Net, masked, mlp, same, untouched
from workbench.surgery.resize import plan_resize, structure


def kept(model, name="0"):
    return wb.shrink_report(model).layers[name].kept


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        x = torch.randn(4, 8, generator=torch.Generator().manual_seed(step))
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
    return loss


@pytest.mark.parametrize(
    ("score", "rows"), [("l1", (1, 2)), ("l2", (0, 2)), (torch.neg, (0, 3)), ("saliency", (1, 3))]
)
def test_scores(score, rows):
    model, x = mlp(2, 4, 1, bias=False, activation=nn.Identity), torch.ones(1, 2)
    model[0].weight.data = torch.tensor([[3.0, 0], [2, 2], [4, 4], [1, 0]])
    model[2].weight.data = torch.tensor([[1.0, 1, 0.1, 9]])  # each row's gradient
    model[0].weight.requires_grad_(False)
    wb.shrink(model, x, 0.5, score=score, calibration=[x], loss_fn=lambda m, b: m(b).sum())
    assert kept(model) == rows
    assert not model[0].weight.requires_grad and model[2].weight.grad is None


def test_global_ranking_leaves_a_near_zero_layer_one_channel():
    model = mlp(8, 8, 8, 2)
    model[0].weight.data *= 1e-6
    best = int(model[0].weight.abs().sum(1).argmax())
    wb.shrink(model, torch.randn(3, 8), 0.5, allocation="global")
    assert kept(model) == (best,) and model[2].out_features == 8
    assert wb.shrink_report(model).layers["0"].spared == {"at least one channel stays": 1}


def test_excluded_and_unnamed_layers_stay_whole():
    x = torch.randn(3, 8)
    for how in ({"sparsity": 0.5, "exclude": "0"}, {"keep": {"2": torch.tensor([0, 1, 2, 5])}}):
        model = wb.shrink(mlp(8, 8, 8, 2), x, **how)
        assert (model[0].out_features, model[2].out_features) == (8, 4)


@pytest.mark.parametrize("given", [False, True])
def test_by_the_channel_masks_of_training(given):
    model, x = mlp(8, 12, 8, 2, activation=nn.Sigmoid), torch.randn(3, 8)
    dense, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters())
    sparsifier = wb.sparsify(model, optimizer, pattern="channel", sparsity=0.25, exclude="4")
    if given:
        expected, model = model(x), wb.shrink(dense, x, masks=sparsifier.masks())
    else:
        train(model, optimizer, range(2))
        expected = model(x)
        wb.shrink(model, x, optimizer=optimizer)
    same(model(x), expected)
    assert (model[0].out_features, model[2].out_features) == (9, 6)
    train(model, optimizer, range(2))


OPTIMIZERS = [
    torch.optim.Adam,
    functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    torch.optim.Adagrad,
    torch.optim.Adafactor,
]


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_the_same_optimizer_goes_on(kind):
    model = nn.Sequential(nn.Linear(8, 16), nn.Sigmoid(), nn.Linear(16, 4, bias=False))
    optimizer = kind(model.named_parameters())
    loss = train(model, optimizer, range(2))  # its graph is still alive
    weight, grad = model[2].weight, model[2].weight.grad
    moments = copy.deepcopy(optimizer.state[weight])
    wb.shrink(model, torch.randn(3, 8), 0.5, optimizer=optimizer)
    columns = list(kept(model))
    assert model[2].weight is weight and torch.equal(weight.grad, grad[:, columns])
    for name, old in moments.items():
        expected = old[:, columns] if old.shape[-1:] == (16,) else old
        assert torch.equal(optimizer.state[weight][name], expected)
    assert optimizer.param_groups[0]["param_names"] == [*dict(model.named_parameters())]
    before = copy.deepcopy(list(model.parameters()))
    assert train(model, optimizer, range(1)) is not loss
    assert len(before) == 4 and not any(map(torch.equal, before, model.parameters()))


def test_shrinking_twice_and_resuming_from_the_original_model():
    def build():
        return mlp(8, 32, 32, 2, bias=False, activation=nn.Sigmoid)

    def sparsify(model, optimizer):
        return wb.sparsify(model, optimizer, "ste", backend="masked")

    model, file = build(), io.BytesIO()
    optimizer = torch.optim.Adam(model.parameters())
    for steps in (range(2), range(2, 4)):
        train(model, optimizer, steps)
        wb.shrink(model, torch.randn(3, 8), 0.5, optimizer=optimizer)
    parts = model, optimizer, sparsify(model, optimizer)
    train(model, optimizer, [4])
    torch.save([json.dumps(structure(model)), *(part.state_dict() for part in parts)], file)
    train(model, optimizer, range(5, 10))

    record, *states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    plan_resize(fresh := build(), json.loads(record)).apply()
    again = torch.optim.Adam(fresh.parameters())
    resumed = fresh, again, sparsify(fresh, again)
    for part, state in zip(resumed, states, strict=True):
        part.load_state_dict(state)
    train(fresh, again, range(5, 10))
    untouched(fresh, model)
    ours, theirs = ((o.state_dict()["state"], s.masks()) for _, o, s in (resumed, parts))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert fresh[2].weight.shape == (8, 8)


def test_a_sparsifier_is_finalized_only_if_shrinking_succeeds():
    model, x = mlp(8, 16, 4), torch.randn(3, 8)
    optimizer = torch.optim.Adam(model.parameters())
    wb.sparsify(model, optimizer, "sr_ste", backend="cpu")
    with pytest.raises(wb.InputError):
        wb.shrink(model, x, keep={"0": [99]})
    train(model, optimizer, range(1))
    assert wb.check_mask(model[0].weight, "2:4")
    expected = masked(model, {"0": [1, 2]})(x)
    with pytest.warns(wb.WorkbenchWarning, match="no longer holds 0.weight"):
        wb.shrink(model, x, keep={"0": [1, 2]}, optimizer=optimizer)
    same(model(x), expected)
    train(model, optimizer, range(1))
    assert type(model[0]) is nn.Linear and model[0].weight.all()


def test_nothing_else_changes():
    def forward(net, x):
        net.calls += 1
        net.cache = x
        return net.b(net.drop(net.norm(net.a(x.relu_()))))

    layers = {"a": nn.Conv2d(3, 4, 2), "b": nn.Conv2d(4, 2, 2).eval(), "norm": nn.BatchNorm2d(4)}
    model = Net(forward, drop=nn.Dropout(), **layers).double().to(memory_format=torch.channels_last)
    model.register_buffer("calls", torch.zeros(()))
    model.a.weight.requires_grad_(False)
    mean, x = model.norm.running_mean.normal_().clone(), torch.randn(2, 3, 4, 4).double()
    state, inputs = torch.get_rng_state(), x.clone()
    with torch.inference_mode():
        wb.shrink(model, (x,), keep={"norm": [1, 3]})
    assert torch.equal(torch.get_rng_state(), state) and torch.equal(x, inputs)
    assert torch.equal(model.norm.running_mean, mean[[1, 3]]) and not model.norm.num_batches_tracked
    assert model.training and not model.b.training and not model.a.weight.requires_grad
    assert not model.calls and not hasattr(model, "cache") and not model.a._forward_hooks
    assert model.b.weight.is_contiguous(memory_format=torch.channels_last)
    model(x).sum().backward()


def test_a_result_that_differs_is_rolled_back():
    def forward(net, x):
        hidden = net.a(x).sigmoid()
        return net.b(hidden) + torch.tensor(sum(hidden.tolist()[0]))  # out of the trace's sight

    model = Net(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 2, bias=False))
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, range(1))
    earlier, state = copy.deepcopy((model, optimizer.state_dict()))
    with pytest.raises(wb.InputError, match="differs from the masked one's"):
        wb.shrink(model, torch.randn(3, 8), 0.5, optimizer=optimizer)
    untouched(model, earlier)
    assert (
        structure(model) == {} and optimizer.state_dict()["param_groups"] == state["param_groups"]
    )
    torch.testing.assert_close(optimizer.state_dict()["state"], state["state"], rtol=0, atol=0)
    assert model.a.weight.grad.shape == (8, 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Give either sparsity or keep"),
        ({"sparsity": 0.5, "keep": {}}, "not both"),
        ({"sparsity": 50}, "from 0 to 1"),
        ({"sparsity": 0.5, "score": "l3"}, "unknown score"),
        ({"sparsity": 0.5, "score": "saliency"}, "needs gradients"),
        ({"sparsity": 0.5, "score": torch.sum}, "for each entry"),
        ({"sparsity": 0.5, "allocation": "erk"}, "unknown allocation"),
        ({"sparsity": 0.5, "exclude": "c"}, "unknown layer"),
        ({"sparsity": 0.5, "example_inputs": torch.ones(3)}, "cannot run on example_inputs"),
        ({"sparsity": 0.5, "example_inputs": None}, "example_inputs must be"),
        ({"sparsity": 0.5, "optimizer": torch.optim.SGD([torch.ones(1)])}, "holds none"),
        ({"keep": [0]}, "must be a mapping"),
        ({"keep": {"heat": [0]}}, "Did you mean 'head'"),
        ({"keep": {"a": 2}}, "list of indices"),
        ({"keep": {"a": []}}, "at least one"),
        ({"keep": {"a": [1, 1]}}, "none twice"),
        ({"keep": {"a": [-1]}}, "from 0 to 3"),
        ({"keep": {"a": torch.ones(4, dtype=torch.bool)}}, "holds True"),
        ({"keep": {"head": [0]}}, "size of the model's output"),
        ({"keep": {"a": [0, 1], "b": [0, 2]}}, "contradicts"),
        ({"masks": {"a.weight": torch.ones(4)}}, r"of shape \(4, 8\)"),
    ],
)
def test_refusals(arguments, message):
    layers = {"a": nn.Linear(8, 4), "b": nn.Linear(8, 4), "head": nn.Linear(4, 2)}
    model = Net(lambda net, x: net.head(net.a(x) + net.b(x)), **layers)
    earlier = copy.deepcopy(model)
    with pytest.raises(wb.InputError, match=message):
        wb.shrink(model, **{"example_inputs": torch.randn(3, 8), **arguments})
    untouched(model, earlier)
    with pytest.raises(wb.InputError, match="has not been through"):
        wb.shrink_report(model)


def test_models_and_optimizers_that_are_refused():
    model, x = mlp(8, 4, 2), torch.randn(3, 8)
    with pytest.raises(wb.InputError, match="LBFGS"):
        wb.shrink(model, x, 0.5, optimizer=torch.optim.LBFGS(model.parameters()))
    with pytest.raises(wb.InputError, match="wrap it afterwards"):
        wb.shrink(nn.DataParallel(model), x, 0.5)
    with pytest.raises(wb.InputError, match="no values yet"):
        wb.shrink(nn.LazyLinear(4), x, 0.5)


def entry(shapes=None, **sizes):
    return {"format": 1, "modules": {"0": {"shapes": shapes or {}, "sizes": sizes}}}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ([], "must be a mapping"),
        ({"format": 2}, "Upgrade"),
        ({"format": 1, "modules": {"9": {}}}, "unknown module"),
        ({"format": 1, "modules": {"0": None}}, "must hold the mappings"),
        (entry(training=0), "unknown size 'training'"),
        (entry({"forward": [1]}), "unknown tensor"),
        (entry({"weight": [10**12, 8]}), "cannot shrink"),
        (entry({"weight": [0, 8]}), "cannot shrink"),
        (entry({"weight": [2]}), "cannot shrink"),
        (entry(out_features=2.0), "cannot shrink"),
        (entry({"weight": [2, 8]}, out_features=2), "bias would have shape"),
        (entry({"weight": [2, 8], "bias": [2]}, out_features=2), "tied tensor"),
    ],
)
def test_a_stored_structure_is_not_trusted(record, message):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    with pytest.raises(wb.InputError, match=message):
        plan_resize(model, record)
