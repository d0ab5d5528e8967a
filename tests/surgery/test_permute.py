import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn

import workbench as wb
from tests.surgery.nets import Net, mlp, same, seasoned, untouched
from workbench.models import GPT, ResNet
from workbench.surgery.search import search


def kept(matrix, n=2, m=4):
    return float(matrix.abs().unflatten(1, (-1, m)).topk(n).values.sum())


@pytest.mark.parametrize(("n", "seed"), [(2, 0), (2, 1), (2, 2), (1, 3), (3, 4)])
def test_the_search_finds_the_best_of_all_35_groupings(n, seed):
    matrix = torch.rand(6, 8, generator=torch.Generator().manual_seed(seed))
    firsts = ((0, *own) for own in itertools.combinations(range(1, 8), 3))
    best = max(kept(matrix[:, [*own, *{*range(8)} - {*own}]], n) for own in firsts)
    order = search(matrix, n, 4, 0, np.random.default_rng(0))
    assert kept(matrix[:, order], n) == pytest.approx(best)


def test_the_search_spreads_planted_columns_over_windows_and_ragged_ends():
    matrix = (torch.arange(517) < 240).float().expand(2, -1)
    order = search(matrix, 2, 4, 1, np.random.default_rng(0))
    assert sorted(order) == list(range(517))
    assert kept(nn.functional.pad(matrix[:, order], (1, 2))) == 2 * 240


def magnitude(model, masks):
    return sum(model.get_parameter(name)[mask].abs().sum().item() for name, mask in masks.items())


def recurrent():
    layers = {"rnn": nn.LSTM(6, 8, 2, bidirectional=True), "head": nn.Linear(16, 4)}
    return Net(lambda net, x: net.head(net.norm(net.rnn(x)[0])), norm=nn.LayerNorm(16), **layers)


def concatenated():
    layers = {"a": nn.Linear(6, 5), "b": nn.Linear(6, 8), "c": nn.Linear(19, 4)}
    return Net(lambda net, x: net.c(torch.cat([net.a(x), x, net.b(x)], 1)), **layers)


MODELS = {
    "odd chain": (lambda: mlp(7, 18, 13, 4), lambda: torch.randn(3, 7)),
    "resnet": (lambda: ResNet(4, 3, (8, 8), depth=1), lambda: torch.randn(2, 4, 6, 6)),
    "gpt": (lambda: GPT(9, 4, width=8, depth=1, heads=2), lambda: torch.randint(9, (2, 4))),
    "lstm": (lambda: recurrent(), lambda: torch.randn(5, 2, 6)),
    "grouped": (
        lambda: nn.Sequential(
            nn.Conv1d(4, 16, 1),
            nn.Conv1d(16, 16, 2, groups=2),
            nn.ConvTranspose1d(16, 4, 2, groups=2),
        ),
        lambda: torch.randn(2, 4, 5),
    ),
    "concatenation": (concatenated, lambda: torch.randn(3, 6)),
}


@pytest.mark.parametrize("pattern", ["2:4", "2:4t"])
@pytest.mark.parametrize("name", MODELS)
def test_the_dense_output_is_unchanged_and_more_is_kept(name, pattern):
    build, draw = MODELS[name]
    model, x = seasoned(build()), draw()
    plain, expected = copy.deepcopy(model), model(x)
    before = magnitude(plain, wb.sparsify(plain, pattern=pattern).masks())
    optimizer = torch.optim.SGD(model.parameters())
    sparsifier = wb.sparsify(model, optimizer, "ste", pattern, permute=True, example_inputs=draw())
    after = magnitude(model, sparsifier.masks())
    assert after > before if pattern == "2:4" else after >= before - 1e-4
    latent = sparsifier.latent()
    sparsifier.finalize().load_state_dict(latent, strict=False)
    same(model(x), expected)


def step(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


def test_moments_move_with_their_weights_just_before_the_first_masks():
    model, x = mlp(8, 16, 4), torch.randn(5, 8)
    twin = copy.deepcopy(model)
    ours, theirs = (torch.optim.Adam(own.parameters(), 0.01) for own in (model, twin))
    late = wb.schedules.Constant(warmup=3)
    sparsifier = wb.sparsify(model, ours, "ste", schedule=late, permute=True, example_inputs=x)
    for taken in range(3):
        assert torch.equal(model[0].weight, twin[0].weight), taken
        step(model, ours, x)
        step(twin, theirs, x)
    order = torch.cdist(sparsifier.latent()["0.weight"], twin[0].weight).argmin(1)
    same(sparsifier.latent()["2.weight"], twin[2].weight[:, order])
    same(ours.state[model[2].weight]["exp_avg"], theirs.state[twin[2].weight]["exp_avg"][:, order])
    assert model[2].weight.abs().sum() > kept(twin[2].weight.detach()) + 1e-3


def test_a_second_call_permutes_the_latent_weights():
    model, x = mlp(8, 16, 4), torch.randn(5, 8)
    expected, optimizer = model(x), torch.optim.SGD(model.parameters())
    wb.sparsify(model, optimizer, "ste")
    latent = wb.sparsify(model, optimizer, "ste", permute=True, example_inputs=x).latent()
    same(torch.func.functional_call(copy.deepcopy(model), latent, x), expected)


def test_pinned_and_returned_channels_keep_their_order():
    def forward(net, x):
        hidden = net.a(x)
        return net.c(net.b(hidden).cumsum(1)), hidden

    model = Net(forward, **{name: nn.Linear(8, 8) for name in "abc"})
    plain = wb.sparsify(copy.deepcopy(model)).finalize()
    with pytest.warns(wb.WorkbenchWarning, match="b.weight .they are an output.*`cumsum`"):
        wb.sparsify(model, permute=True, example_inputs=torch.randn(2, 8)).finalize()
    untouched(model, plain)


def fails(weight):
    raise wb.InputError("no score")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"example_inputs": None}, "needs example_inputs"),
        ({"example_inputs": torch.ones(3)}, "cannot run on example_inputs"),
        ({"pattern": "unstructured", "sparsity": 0.5}, "serves N:M"),
        ({"masks": {"2.weight": wb.make_mask(torch.ones(4, 16), "2:4")}}, "masks given"),
        ({"method": "imp", "total_steps": 100}, "rewind"),
        ({"method": wb.methods.Magnitude(score=fails)}, "no score"),
    ],
)
def test_refusals_leave_the_order_alone(arguments, message):
    model = mlp(8, 16, 4)
    earlier, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters())
    with pytest.raises(wb.InputError, match=message):
        wb.sparsify(
            model, optimizer, permute=True, **{"example_inputs": torch.ones(8), **arguments}
        )
    untouched(model, earlier)
