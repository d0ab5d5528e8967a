"""A method's default allocation, LAMP, OWL, a user's own, and what a score sees of the inputs."""

import copy

import pytest
import torch
from torch import nn

import workbench as wb
from tests.oracles import mlp, train
from tests.processes import TINY
from tests.sparsity.methods import test_every_method as every
from tests.sparsity.methods.test_later_methods import correlated

HERE = "tests.sparsity.test_own_allocations"


def kept(sparsifier):
    return [int(mask.sum()) for mask in sparsifier.masks().values()]


def first_denser(layers, sparsity, by=0.25):
    return {layer.name: sparsity - by * (layer == layers[0]) for layer in layers}


@pytest.mark.parametrize("name", ["snip", "grasp", "synflow", "imp", "acdc", "granet"])
def test_these_rank_globally_where_the_pattern_allows(name):
    results = {}
    for allocation in (None, "global", "uniform"):
        *_, sparsifier, run = every.setup(name, "unstructured", allocation=allocation)
        run()
        results[allocation] = sparsifier.masks()["0.weight"]
    assert torch.equal(results[None], results["global"])
    assert results[None].sum() != results["uniform"].sum() == 128
    all_their_own = {"*": 0.5}
    *_, sparsifier, run = every.setup(name, "unstructured", layers=all_their_own)
    run()
    assert kept(sparsifier) == [256, 256]


def test_a_stored_run_says_which_allocation_auto_was():
    words = *TINY, "method=snip"
    assert wb.train(*words, "pattern=unstructured", "sparsity=0.5").config["allocation"] == "global"
    assert wb.train(*words).config["allocation"] == "uniform"


def test_lamp_ranks_each_square_over_the_larger_ones():
    model = mlp(16, 24, 4)
    model[2].weight.data *= 1e-3  # which global magnitude would empty
    scores = []
    for layer in model[::2]:
        squares = layer.weight.detach().flatten().double() ** 2
        scores.append(torch.stack([own / squares[squares >= own].sum() for own in squares]))
    cutoff = torch.cat(scores).topk(48).values[-1]
    masks = wb.sparsify(model, None, "magnitude", "unstructured", 0.9, allocation="lamp").masks()
    for mask, own in zip(masks.values(), scores, strict=True):
        assert torch.equal(mask.flatten(), own >= cutoff)


def test_owl_leaves_denser_the_blocks_with_more_outliers():
    model = nn.Sequential(*(mlp(20, 20, 20) for _ in range(3)))
    inputs, shares = (x := correlated(64, 20) * torch.rand(20) ** 4), []
    for block in model:
        pairs = (block[0], x), (block[2], block[:2](x))
        scores = torch.stack([layer.weight.abs() * own.norm(dim=0) for layer, own in pairs])
        shares.append((scores > 3 * scores.mean()).double().mean())
        x = block(x)
    shares = torch.stack(shares)
    relief = 2 * 0.08 * (shares - shares.min()) / (shares.max() - shares.min())
    expected = (0.7 - (relief - relief.mean())).repeat_interleave(2)
    options = {"allocation": wb.allocations.OWL(3), "calibration": inputs}
    sparsifier = wb.sparsify(model, None, "wanda", "unstructured", 0.7, **options)
    assert kept(sparsifier) == [400 - round(400 * own) for own in expected.tolist()]
    assert max(kept(sparsifier)) - min(kept(sparsifier)) == 64


@pytest.mark.parametrize("name", ["magnitude", "gmp", "sr_ste", "rigl", "synflow", "sparsegpt"])
def test_a_function_is_asked_whenever_the_sparsity_changes_and_a_resume_is_exact(name):
    asked = []

    def own(layers, sparsity):
        asked.append(sparsity)
        return torch.tensor([sparsity / 2, sparsity])

    *first, run_first = every.setup(name, "unstructured", allocation=own)
    run_first(0, 5)
    states = copy.deepcopy([part.state_dict() for part in first])
    run_first(5)
    assert asked == sorted(set(asked)) and asked[-1] == 0.75 and (len(asked) > 1) == (name == "gmp")
    assert kept(first[2]) == [320, 128]
    *second, run_second = every.setup(name, "unstructured", allocation=own)
    for part, state in zip(second, states, strict=True):
        part.load_state_dict(state)
    run_second(5)
    torch.testing.assert_close(first[0].state_dict(), second[0].state_dict(), rtol=0, atol=0)


def test_an_allocation_by_its_target_or_as_an_object():
    words = *TINY, "method=magnitude", "pattern=unstructured", "sparsity=0.75"
    run = wb.train(*words, f"allocation={{_target_:{HERE}.first_denser,by:0.5}}")
    assert [own["sparsity"] for own in run.summary["layers"].values() if not own["skipped"]] == [
        *(0.25, 0.75, 0.75, 0.75)
    ]
    run = wb.train(*words, allocation=wb.allocations.OWL(2))
    expected = {"_target_": "workbench.allocations.OWL", "outlier": 2, "spread": 0.08}
    assert run.config["allocation"] == expected


@pytest.mark.parametrize(
    ("allocation", "pattern", "message"),
    [
        ("lampp", "unstructured", "Did you mean 'lamp'"),
        ("owl", "unstructured", "allocation 'OWL' looks at data, so it needs calibration"),
        ("lamp", "2:4", "pattern '2:4' fixes it"),
        (lambda layers, sparsity: sparsity, "unstructured", "for each of its 2 layers"),
        (lambda layers, sparsity: [0.5, 2], "unstructured", "gives 2.weight must be a number"),
        (lambda layers, sparsity: {"0.weight": 0}, "unstructured", "gives 2.weight must be"),
    ],
)
def test_a_bad_allocation_is_refused_and_changes_nothing(allocation, pattern, message):
    model = mlp(8, 8, 8)
    with pytest.raises(wb.InputError, match=message):
        wb.sparsify(model, None, "magnitude", pattern, 0.5, allocation=allocation)
    assert model[0].weight.all()


@pytest.mark.parametrize("make", [lambda: mlp(16, 24, 8), every.Zoo])
def test_wanda_is_one_line_on_the_input_norms(make):
    model, batches = make(), list(torch.randn(2, 8, 3, 16))
    mine = wb.methods.Magnitude(lambda weight, input_norms: weight.abs() * input_norms)
    ours, expected = (
        wb.sparsify(copy.deepcopy(model), None, own, calibration=batches).masks()
        for own in (mine, "wanda")
    )
    torch.testing.assert_close(ours, expected)


def test_a_method_sees_the_gram_matrix_of_the_pruned_model_so_far():
    model, x, seen = mlp(16, 12, 8), torch.randn(40, 16), []

    def mine(layer):
        seen.append((layer.input_gram, layer.input_norms))
        return layer.choose(layer.weight.abs())

    wb.sparsify(model, None, mine, calibration=x.split(16))
    for (gram, norms), inputs in zip(seen, (x, model[:2](x).detach()), strict=True):
        torch.testing.assert_close(gram, inputs.T @ inputs)
        torch.testing.assert_close(norms, inputs.norm(dim=0).expand_as(norms))


def test_inputs_that_are_not_there_are_refused_in_time():
    model = mlp(8, 8)
    optimizer, late = torch.optim.SGD(model.parameters()), {"total_steps": 9}
    with pytest.raises(wb.InputError, match="'gmp' looks at data, so it needs calibration"):
        wb.sparsify(model, optimizer, wb.methods.GMP(lambda input_norms: input_norms), **late)

    class Early(wb.methods.Method):
        def observe(self, layer):
            return layer.input_gram

    wb.sparsify(model, optimizer, Early(), calibration=[torch.randn(4, 8)])
    with pytest.raises(wb.InputError, match="only while its mask is being chosen"):
        train(model, optimizer, 1, torch.randn(4, 8))
