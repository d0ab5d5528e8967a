"""Masks move in compressed layers as they do in masked ones."""

import copy
import itertools

import pytest
import torch
from torch import nn

import workbench as wb
from tests.nn.test_compressed import Largest
from workbench.nn import CompressedLinear
from workbench.sparsity.compressed import draws, history

STEPS, EVERY = 9, wb.schedules.Constant(refresh_every=2)


def twins(pattern, sparsity, sizes=(22, 37, 24, 6)):
    """A masked model with its masks, and a compressed one with the same start. In float64, so that
    no rounding turns a rank."""
    layers = [nn.Linear(a, b) for a, b in itertools.pairwise(sizes)]
    masked = nn.Sequential(*(own for layer in layers for own in (layer, nn.Tanh()))).double()
    compressed, masks = copy.deepcopy(masked), {}
    for i in range(0, len(masked), 2):
        mask = masks[f"{i}.weight"] = wb.make_mask(
            torch.rand_like(masked[i].weight), pattern, sparsity
        )
        options = {"mask": mask, "pattern": pattern, "sparsity": sparsity}
        compressed[i] = CompressedLinear.from_dense(masked[i], **options)
    return masked, compressed, masks


def train(model, optimizer, steps=range(STEPS), run=None):
    for step in steps:
        data = torch.randn(2, 16, 22, generator=torch.Generator().manual_seed(step)).double()
        (run or model)(data[0]).sum().backward()  # which must not count
        optimizer.zero_grad()
        for x in data:
            ((run or model)(x) - x[:, :6]).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()


def started(model, method, make=torch.optim.AdamW, **options):
    optimizer = make(model.parameters(), lr=0.02)
    options = {"schedule": EVERY, "total_steps": STEPS, "seed": 3, **options}
    return optimizer, wb.sparsify(model, optimizer, method, **options)


def assert_agree(method, pattern, sparsity, make=torch.optim.AdamW, budget=6000, compile=False):
    masked, compressed, masks = twins(pattern, sparsity)
    options = {"pattern": pattern, "sparsity": sparsity, "allocation": "uniform"}
    optimizer, theirs = started(masked, method, make, masks=masks, backend="masked", **options)
    train(masked, optimizer)
    optimizer, ours = started(compressed, method, make, memory_budget=budget)
    run = (
        torch.compile(compressed.forward, backend="aot_eager", fullgraph=True) if compile else None
    )
    train(compressed, optimizer, run=run)
    torch.testing.assert_close(ours.masks(), theirs.masks())
    torch.testing.assert_close(ours.latent(), theirs.latent())
    moved = any((masks[name] != own).any() for name, own in ours.masks().items())
    assert moved == (method != "static")
    expected, found = theirs.stats(), ours.stats()
    # A layer that was never dense has lost nothing to its first mask.
    same = [key for key in expected if moved or "/kept_" not in key]
    assert found.keys() == expected.keys()
    assert {k: found[k] for k in same} == pytest.approx({k: expected[k] for k in same}, abs=1e-6)


@pytest.mark.parametrize("method", ["static", "set", "rigl", "mest", "granet"])
@pytest.mark.parametrize(
    ("pattern", "sparsity"),
    [("unstructured", 0.9), ("fan_in", 0.7), ("block:2x4", 0.7), ("2:4", None), ("2:4t", None)],
)
def test_masks_weights_and_statistics_agree_with_a_masked_run(method, pattern, sparsity):
    assert_agree(method, pattern, sparsity)


@pytest.mark.parametrize("min_salient", [0, 0.9])
def test_srigl_agrees_and_may_lose_neurons(min_salient):
    assert_agree(wb.methods.SRigL(0.6, min_salient=min_salient), "fan_in", 0.7)


def test_it_agrees_when_compiled_and_under_sgd():
    assert_agree(
        "rigl", "unstructured", 0.8, lambda p, lr: torch.optim.SGD(p, lr, 0.9), compile=True
    )


@pytest.mark.parametrize("name", ["Rprop", "RMSprop", "Adagrad", "Adamax", "NAdam", "ASGD"])
def test_it_agrees_under_other_optimizers(name):
    assert_agree("set", "unstructured", 0.3, getattr(torch.optim, name))


def test_layers_that_keep_nothing_are_told_apart():
    dense = nn.Linear(3, 2), nn.Linear(2, 5)
    model = nn.Sequential(*(CompressedLinear.from_dense(own, sparsity=0.99) for own in dense))
    optimizer, sparsifier = started(model, "rigl")
    for _ in range(3):
        model(torch.ones(4, 3)).sum().backward()
        optimizer.step()
    assert [int(mask.sum()) for mask in sparsifier.masks().values()] == [0, 0]


def test_a_method_that_needs_whole_matrices_gets_them_within_the_budget():
    assert_agree("cht", "unstructured", 0.8, budget="1MB")
    with pytest.raises(wb.InputError, match=r"needs all of 0.weight at once.*budget is 100 B"):
        assert_agree("cht", "unstructured", 0.8, budget=100)


class Momentum(wb.methods.Method):
    """A user's own, which reads and writes all that a layer offers."""

    def before_step(self, layer):
        layer.set_grad(layer.grad + 0.01 * layer.weight.sign())

    def observe(self, layer):
        layer.grad.add_(1)  # a copy, so the next line must not see this
        layer.state["mean"] = 0.5 * layer.state.get("mean", 0) + layer.grad

    def update(self, layer):
        worth = layer.weight.abs() / (layer.optimizer_state("exp_avg_sq").sqrt() + 1)
        worth *= 1 + 0.1 * torch.rand(layer.shape[1], generator=layer.generator)
        growth = layer.state["mean"].abs() / layer.weight.abs().amax(1, keepdim=True).clamp(min=0.1)
        growth += layer.random() * growth.mean() + 0.01 * layer.random()
        mask = layer.grow(layer.drop(layer.mask, worth, 0.4), growth, int(layer.mask.sum()))
        return wb.methods.Reweighted(mask, torch.where(layer.mask, layer.weight, 0.01))


def test_a_users_own_method_agrees_with_no_whole_matrix():
    assert_agree(Momentum(), "unstructured", 0.8, budget=100)


def test_a_score_of_ones_own_meets_ties_and_nan():
    def coarse(grad):
        return torch.where(grad > 0.02, torch.nan, (100 * grad).round())

    def few(weight):
        return 1.0 * (weight > 0.15) - 2.0 * (weight < 0)

    for grow in (coarse, few):
        assert_agree(wb.methods.RigL(0.5, drop=coarse, grow=grow), "unstructured", 0.6)


def test_infinite_scores_agree_in_ragged_blocks():
    assert_agree(wb.methods.RigL(0.3, grow=lambda weight: 1 / weight), "block:3x3", 0.5)


@pytest.mark.parametrize("first", ["model", "sparsifier"])
def test_a_stock_checkpoint_resumes_exactly(first):
    whole = twins("fan_in", 0.7)[1]
    optimizer, expected = started(whole, "srigl")
    train(whole, optimizer, range(5))
    torch.save([whole.state_dict(), optimizer.state_dict()], "checkpoint.pt")
    train(whole, optimizer, range(5, STEPS))

    resumed, states = twins("fan_in", 0.7)[1], torch.load("checkpoint.pt")
    if first == "model":
        resumed.load_state_dict(states[0])
    optimizer, sparsifier = started(resumed, "srigl")
    optimizer.load_state_dict(states[1])
    resumed.load_state_dict(states[0])
    train(resumed, optimizer, range(5, STEPS))
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert sparsifier.stats() == expected.stats()


@pytest.mark.parametrize("method", ["set", "rigl", "srigl", "mest"])
def test_no_tensor_has_the_dense_size(method):
    layers = (CompressedLinear(600, 600, sparsity=0.98, pattern="fan_in") for _ in range(2))
    model = nn.Sequential(*layers)
    before = model[0].columns.clone()
    with Largest() as largest:
        optimizer, sparsifier = started(model, method, memory_budget="1MB")
        for _ in range(2):
            model(torch.randn(8, 600)).square().sum().backward()
            optimizer.step()
        sparsifier.stats(), sparsifier.report(), optimizer.state_dict()
    assert not torch.equal(before, model[0].columns) and largest.entries <= 600**2 / 6


@pytest.mark.parametrize("pattern", ["unstructured", "fan_in", "block:2x2"])
def test_a_huge_layer_draws_only_its_highest_scores_and_follows_only_some_rows(
    pattern, monkeypatch
):
    monkeypatch.setattr(draws, "MOST_EXACT", 0)
    monkeypatch.setattr(history, "MOST_BITS", 400_000)
    layer = CompressedLinear(1000, 1000, sparsity=0.97, pattern=pattern)
    optimizer, sparsifier = started(layer, wb.methods.SET(0.5))
    seen = [sparsifier.masks()["weight"]]
    for _ in range(2):
        optimizer.step(), optimizer.step()
        seen.append(sparsifier.masks()["weight"])
    grown = seen[1] & ~seen[0]
    assert wb.check_mask(seen[2], pattern) and (seen[2].sum(), grown.sum()) == (30_000, 15_000)
    quarters = grown.view(2, 500, 2, 500).sum((1, 3)).flatten().tolist()
    assert quarters == pytest.approx([3750] * 4, rel=0.1)
    ever, both = torch.stack(seen).any(0).float().mean(), (seen[0] & seen[2]).sum()
    stats = sparsifier.stats()
    assert stats["mask/ever_active"] == pytest.approx(float(ever), rel=0.05)
    assert stats["mask/first_overlap"] == pytest.approx(float(both / (60_000 - both)), rel=0.1)


def test_layers_put_into_a_stock_encoder_by_hand_serve_too():
    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2
    ).eval()
    dense = copy.deepcopy(encoder)
    for ours, theirs in zip(encoder.layers, dense.layers, strict=True):
        ours.linear1 = CompressedLinear(8, 16, sparsity=0.5)
        theirs.linear1 = ours.linear1.to_dense()
    started(encoder, "rigl")
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3])
    expected = dense(x, src_key_padding_mask=padding)
    with torch.no_grad():
        torch.testing.assert_close(encoder(x, src_key_padding_mask=padding), expected)


def test_it_says_so_if_a_parametrization_hides_a_layer():
    model = twins("unstructured", 0.5)[1]
    nn.utils.parametrize.register_parametrization(model[2], "weight", nn.Tanh())
    with pytest.warns(UserWarning, match="2.weight is computed .* will not move"):
        started(model, "rigl")


def mixed():
    return nn.Sequential(CompressedLinear(16, 16, sparsity=0.75), nn.Linear(16, 8))


def test_dense_layers_are_pruned_only_if_the_call_says_how():
    report = started(mixed(), "rigl")[1].report()
    assert (report["0.weight"].pattern, report["0.weight"].backend) == ("unstructured", "cpu")
    assert report["0.weight"].sparsity == 0.75 and "no pattern" in report["1.weight"].skipped
    report = started(mixed(), "rigl", sparsity=0.75, backend="masked")[1].report()
    assert [(own.sparsity, own.backend) for own in report.values()] == [
        (0.75, "torch.sparse"),
        (0.75, "masked"),
    ]
    report = started(mixed(), "set", layers={"0": None, "1": "2:4"})[1].report()
    assert [own.sparsity for own in report.values()] == [0.75, 0.5]


@pytest.mark.parametrize(
    ("method", "options", "said"),
    [
        ("sr_ste", {}, "method 'sr_ste' needs a dense latent weight, and 0.weight is a Compressed"),
        ("top_kast", {}, "method 'top_kast' needs a dense latent weight"),
        ("dense", {}, "method 'dense' trains dense"),
        ("gmp", {"schedule": None}, "method 'gmp' has a dense phase"),
        ("wanda", {"calibration": [torch.ones(2, 16)]}, "method 'wanda' runs the model on dense"),
        ("rigl", {"allocation": "global"}, "allocation 'global' ranks dense weights"),
        ("rigl", {"sparsity": 0.5}, "cannot start from 'unstructured' at 0.5"),
        ("rigl", {"pattern": "1:4"}, "cannot start from '1:4'"),
        ("rigl", {"permute": True}, "permute=True reorders"),
        ("rigl", {"masks": {"0.weight": torch.ones(16, 16)}}, "from_dense"),
    ],
)
def test_what_needs_dense_weights_is_refused_by_name(method, options, said):
    with pytest.raises(wb.InputError, match=said):
        started(mixed(), method, **options)


def test_a_mask_cannot_outgrow_its_layer():
    optimizer, _ = started(mixed(), wb.methods.MEST(soft=True))
    with pytest.raises(wb.InputError, match="would keep 77 weights of 0.weight.*room for 64"):
        optimizer.step(), optimizer.step()
