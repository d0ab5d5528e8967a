import random

import pytest
import torch
from torch import nn

import workbench as wb
from tests.oracles import highest, integers, mlp, train


def densities(sparsifier):
    return [mask.double().mean().item() for mask in sparsifier.masks().values()]


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def test_erk_on_lenet():
    sparsifier = wb.sparsify(
        mlp(784, 300, 100, 10), None, "static", "unstructured", 0.9, allocation="erk"
    )
    assert densities(sparsifier) == pytest.approx([0.079568, 0.230189, 1.0], abs=3e-5)


def random_model(seed):
    rng = random.Random(seed)
    sizes = [
        (rng.randint(3, 20), rng.randint(3, 20), rng.randint(0, 3))
        for _ in range(rng.randint(1, 5))
    ]
    model = nn.Sequential(*(nn.Conv2d(*s) if s[2] else nn.Linear(*s[:2]) for s in sizes))
    for layer in model:
        layer.weight.data = (1 + integers(*layer.weight.shape).abs()) * torch.randn(()).sign()
    return model, rng.uniform(0, 0.9)


@pytest.mark.parametrize("seed", range(20))
def test_erk_meets_the_budget_in_proportion_to_the_sum_of_the_dimensions(seed):
    model, sparsity = random_model(seed)
    masks = (
        wb.sparsify(model, None, "static", "unstructured", sparsity, allocation="erk")
        .masks()
        .values()
    )
    assert (~flat(masks)).sum() == round(sparsity * len(flat(masks)))
    partial = [mask for mask in masks if not mask.all()]
    scale = sum(mask.sum() for mask in partial) / sum(sum(mask.shape) for mask in partial)
    for mask in masks:
        assert mask.sum() == pytest.approx(min(mask.numel(), scale * sum(mask.shape)), abs=1.5)


@pytest.mark.filterwarnings("ignore:.*no weight at all")
@pytest.mark.parametrize("seed", range(20))
def test_global_is_one_ranking_ties_included(seed):
    model, sparsity = random_model(seed)
    sizes = flat(layer.weight for layer in model).abs()
    masks = wb.sparsify(
        model, pattern="unstructured", sparsity=sparsity, allocation="global"
    ).masks()
    assert torch.equal(
        flat(masks.values()), highest(sizes, len(sizes) - round(sparsity * len(sizes)))
    )


def test_global_channels_of_different_sizes_compete_by_their_mean():
    model = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 3))
    model[0].weight.data = torch.tensor([7.0, 1, 5, 3])[:, None].repeat(1, 2)
    model[1].weight.data = torch.tensor([2.0, 6, 4])[:, None].repeat(1, 4)
    wb.sparsify(model, pattern="channel", sparsity=0.6, allocation="global")
    assert [layer.weight[:, 0].tolist() for layer in model] == [[7, 0, 5, 0], [0, 6, 0]]


def test_a_layer_with_its_own_settings_takes_no_part():
    layers = {
        "*": None,
        "0": 0.5,
        "2": "1:4",
        "4": {"pattern": "2:4t", "algorithm": "best"},
        "6": "fan_in",
    }
    model = mlp(16, 16, 16, 16, 16, 48)
    sparsifier = wb.sparsify(
        model, None, "static", "unstructured", 0.75, allocation="erk", layers=layers
    )
    assert densities(sparsifier) == pytest.approx([0.5, 0.25, 0.5, 5 / 16, 171 / 768])
    patterns = [record.pattern for record in sparsifier.report().values()]
    assert patterns == ["unstructured", "1:4", "2:4t", "fan_in", "unstructured"]


def test_global_across_two_optimizers_is_exact_after_every_step():
    model = mlp(16, 12, 8)
    optimizers = [torch.optim.SGD(layer.parameters(), lr=2.0) for layer in model[::2]]
    sparsifier = wb.sparsify(model, optimizers, "ste", "unstructured", 0.5, allocation="global")
    for _ in range(3):
        train(model, optimizers[0], 1, torch.randn(4, 16))
        optimizers[1].step()
        expected = highest(flat(sparsifier.latent().values()).abs(), 144)
        assert torch.equal(flat(layer.weight for layer in model[::2]) != 0, expected)


def test_given_masks_set_the_sparsity_or_are_said_to_differ():
    masks = {"weight": torch.arange(64).view(8, 8) < 16}
    assert densities(wb.sparsify(nn.Linear(8, 8), pattern="unstructured", masks=masks)) == [0.25]
    with pytest.warns(wb.WorkbenchWarning, match="75.0% sparse, not 50.0%"):
        wb.sparsify(nn.Linear(8, 8), pattern="unstructured", sparsity=0.5, masks=masks)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allocation": "ERK", "sparsity": 0.5}, "Did you mean 'erk'"),
        ({"allocation": "erk", "pattern": "2:4"}, "pattern '2:4' fixes it"),
        ({"allocation": "global", "layers": {"*": 0.5}}, "nothing to share out"),
        ({}, "needs a sparsity"),
        ({"layers": {"0": 0.5, "2": None}}, "needs a sparsity"),
        ({"sparsity": 1}, "no weight"),
        ({"pattern": "2:4", "layers": {"0": 0.9}}, "contradicts"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(wb.InputError, match=message):
        wb.sparsify(mlp(8, 8, 8), **{"pattern": "unstructured", **options})
