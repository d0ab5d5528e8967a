"""The methods from 2020 on, each beside its paper's formula in plain torch or plain loops."""

import copy
import itertools
import math

import pytest
import torch
from torch import nn

import workbench as wb
from tests.oracles import greedy_mask, mlp
from workbench.sparsity.methods import cht, proxsparse

methods = wb.methods


def highest(scores, count, among=None):
    ranked = scores if among is None else scores.masked_fill(~among, -math.inf)
    order = ranked.flatten().argsort(descending=True, stable=True)[:count]
    return torch.zeros(scores.numel(), dtype=torch.bool).index_fill(0, order, True).view_as(scores)


def layer_with(method, *mask, optimizer=torch.optim.SGD, steps=20, lr=0.1, options=None, **more):
    """A Linear, its Sparsifier, the weight that it began with, and a step on a given gradient."""
    model = nn.Linear(16, 8, bias=False)
    start = model.weight.detach().clone()
    optimizer = optimizer(model.parameters(), lr=lr, **options or {})
    sparsifier = wb.sparsify(model, optimizer, method, *mask, total_steps=steps, **more)

    def step(grad):
        optimizer.zero_grad()
        (model.weight * grad).sum().backward()
        optimizer.step()
        return sparsifier.masks()["weight"]

    return model, sparsifier, start, step


def test_granet_prunes_globally_along_the_ramp_and_regrows_in_each_layer():
    model, total, every = mlp(16, 8, 12), 32, 4
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    weights = [own.weight.detach().clone() for own in model[::2]]
    masks = [torch.ones_like(own, dtype=torch.bool) for own in weights]
    options = {"schedule": {"refresh_every": every, "end": 24}, "total_steps": total}
    sparsifier = wb.sparsify(model, optimizer, "granet", "unstructured", 0.75, **options)
    for step in range(1, total + 1):
        grads = [torch.randn_like(own) for own in weights]
        optimizer.zero_grad()
        sum((own.weight * g).sum() for own, g in zip(model[::2], grads, strict=True)).backward()
        optimizer.step()
        weights = [(w - 0.05 * g) * m for w, g, m in zip(weights, grads, masks, strict=True)]
        if step % every == 0 and step < total:
            sparsity = 0.75 * (1 - (1 - min(1, step / 24)) ** 3)
            sizes, alive = (torch.cat([t.flatten() for t in own]) for own in (weights, masks))
            kept = highest(sizes.abs(), 224 - round(224 * sparsity), alive).split([128, 96])
            share = 0.005 + 0.495 * (1 + math.cos(math.pi * step / total)) / 2
            for i, own in enumerate(kept):
                count, own = int(own.sum()), own.view_as(masks[i])
                stay = highest(weights[i].abs(), count - int(share * count), own)
                masks[i] = stay | highest(grads[i].abs(), count - int(stay.sum()), ~stay)
                weights[i] *= masks[i]
        assert all(map(torch.equal, sparsifier.masks().values(), masks)), step
    torch.testing.assert_close([own.weight for own in model[::2]], weights)


def test_mest_drops_by_weight_and_gradient_and_less_as_the_run_goes_on():
    method = methods.MEST(0.25, gradient_weight=0.5)
    model, sparsifier, _, step = layer_with(method, "unstructured", 0.5, steps=16)
    for taken in range(1, 17):
        mask, grad = sparsifier.masks()["weight"], torch.randn(8, 16)
        worth = (model.weight - 0.1 * grad).abs() + 0.5 * grad.abs()
        moved = 16 if taken < 9 else 8 if taken < 12 else 0
        new = step(grad)
        assert torch.equal(new & mask, highest(worth, 64 - moved, mask)) and new.sum() == 64
        assert not model.weight[~mask].any()


def test_soft_mest_is_denser_until_its_last_quarter():
    method = methods.MEST(0.5, gradient_weight=0, soft=True)
    model, sparsifier, _, step = layer_with(method, "unstructured", 0.75, steps=16)
    for taken in range(1, 17):
        mask, grad = sparsifier.masks()["weight"], torch.randn(8, 16)
        best = highest((model.weight - 0.1 * grad).abs(), 32, mask)
        new = step(grad)
        assert new[best].all() and new.sum() == (48 if taken < 9 else 40 if taken < 12 else 32)


def ch2_l3n(links):
    """By its definition: a sum over the paths u - z - v - j, and the same from the other side."""

    def one_side(a):
        scores = torch.zeros(a.shape, dtype=torch.float64)
        for u, v in itertools.permutations(range(len(a)), 2):
            if common := int((a[u] & a[v]).sum()):
                scores[u] += (common + 1) / max(int(a[v].sum()) - common, 1) * a[v].double()
        return scores

    return one_side(links) + one_side(links.T).T


def test_cht_grows_the_links_that_score_highest():
    schedule = wb.schedules.Constant(refresh_every=1)
    parts = layer_with(methods.CHT(0.25, sample=False), "unstructured", 0.75, schedule=schedule)
    model, sparsifier, _, step = parts
    stay = highest(model.weight.abs(), 24, sparsifier.masks()["weight"])
    grown, scores = step(torch.zeros(8, 16)) & ~stay, ch2_l3n(stay)
    assert grown.sum() == 8 and model.weight[stay].all()
    assert scores[grown].min() >= scores[~grown & ~stay].max() - 1e-5 > 0


def test_cht_moves_the_links_of_a_neuron_that_nothing_feeds():
    model = mlp(4, 4, 4)
    first, second = torch.eye(4, dtype=torch.bool), torch.eye(4, dtype=torch.bool)
    first[3, 3], first[0, 1], second[3, 3], second[0, 3] = False, True, False, True
    masks, seen = {"0.weight": first, "2.weight": second}, {}

    class Spy(methods.Method):
        def setup(self, layers):
            seen.update(layers.on_paths({x: masks[x.name] for x in layers}))

    wb.sparsify(copy.deepcopy(model), None, Spy(), "unstructured", 0.75)
    kept_first, kept_second = seen.values()
    assert torch.equal(kept_first, first) and (second ^ kept_second).nonzero().tolist() == [[0, 3]]
    optimizer, method = torch.optim.SGD(model.parameters()), methods.CHT(0, sample=False)
    options = {"masks": masks, "total_steps": 9, "schedule": {"refresh_every": 1}}
    sparsifier = wb.sparsify(model, optimizer, method, "unstructured", 0.75, **options)
    optimizer.step()
    after = sparsifier.masks()["2.weight"]
    assert not after[0, 3] and after.sum() == 4 and after[kept_second].all()


def test_chts_draws_in_proportion_to_a_power():
    class Layer:
        def random(self):
            return torch.rand(40_000, 3)

    sizes = torch.tensor([1.0, -2.0, 3.0]).expand(40_000, 3)
    shares = cht.CHT()._drawn(Layer(), sizes, 2).argmax(1).bincount() / 40_000
    torch.testing.assert_close(shares, torch.tensor([1, 4, 9]) / 14, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.05}),
        (torch.optim.AdamW, {"weight_decay": 0.5, "fused": True}),
    ],
)
def test_str_is_autograd_through_the_soft_threshold(optimizer, options):
    parts = layer_with(
        methods.STR(-3), "unstructured", optimizer=optimizer, options=options, lr=0.02
    )
    model, sparsifier, weight, step = parts
    leaves = [weight.requires_grad_(), logit := torch.tensor(-3.0, requires_grad=True)]
    stock = optimizer(leaves, lr=0.02, **options)

    def effective():
        return weight.sign() * (weight.abs() - logit.sigmoid()).relu()

    for grad in 0.1 * torch.randn(10, 8, 16):
        stock.zero_grad()
        (effective() * grad).sum().backward()
        stock.step(), step(grad)
        torch.testing.assert_close(model.weight, effective())
    reached = float((effective() == 0).float().mean())
    assert sparsifier.report()["weight"].sparsity == pytest.approx(reached) and reached > 0.1


def test_str_says_that_it_ignores_a_sparsity():
    with pytest.warns(wb.WorkbenchWarning, match="'str' finds its own sparsity"):
        sparsifier = layer_with("str", "unstructured", 0.9)[1]
    assert sparsifier.report()["weight"].sparsity < 0.2


def test_top_kast_trains_a_wider_set_than_it_uses():
    model, sparsifier, weight, step = layer_with(methods.TopKAST(0.25, 0.1), "unstructured", 0.75)
    for grad in torch.randn(6, 8, 16):
        forward, backward = highest(weight.abs(), 32), highest(weight.abs(), 64)
        torch.testing.assert_close(model.weight, weight * forward)
        penalty = 0.1 * weight * (forward + (backward & ~forward) / 0.25)
        weight = weight - 0.1 * (grad * backward + penalty)
        step(grad)
    torch.testing.assert_close(sparsifier.latent()["weight"], weight)


def test_movement_is_autograd_through_a_straight_through_top_k():
    model, _, weight, step = layer_with("movement", "unstructured", 0.75, steps=12)
    scores, mask = torch.zeros(8, 16, requires_grad=True), torch.ones(8, 16)
    stock = torch.optim.SGD([weight.requires_grad_()], lr=0.1), torch.optim.Adam([scores], lr=0.01)
    for taken, grad in enumerate(torch.randn(12, 8, 16), 1):
        weight.grad = scores.grad = None
        (weight * (mask + (scores - scores.detach())) * grad).sum().backward()
        stock[0].step(), stock[1].step(), step(grad)
        sparsity = 0.75 * (1 - (1 - min(1, taken / 9)) ** 3)
        mask = highest(scores.detach(), 128 - round(128 * sparsity)).float()
        torch.testing.assert_close(model.weight, weight * mask)


def test_ast_adds_its_decay_after_the_momentum():
    options = {"betas": (0.8, 0.9), "weight_decay": 0.1}
    parts = layer_with(methods.AST(0.5, 4), optimizer=torch.optim.AdamW, options=options, lr=0.01)
    model, sparsifier, weight, step = parts
    first = second = 0
    for t, grad in enumerate(torch.randn(8, 8, 16), 1):
        first = 0.8 * first + 0.2 * grad
        u = first + 0.5 * min(1, t / 4) * weight * ~greedy_mask(weight.abs())
        second = 0.9 * second + 0.1 * u**2
        adam = u / (1 - 0.8**t) / ((second / (1 - 0.9**t)).sqrt() + 1e-8)
        weight = weight * (1 - 0.01 * 0.1) - 0.01 * adam
        step(grad)
        torch.testing.assert_close(sparsifier.latent()["weight"], weight)
    torch.testing.assert_close(model.weight, weight * greedy_mask(weight.abs()))


def correlated(tokens, width):
    return torch.randn(tokens, width) @ (torch.eye(width) + 0.4 * torch.randn(width, width))


@pytest.mark.parametrize("mask", [("2:4",), ("unstructured", 0.75)])
def test_ria_scores_each_layer_on_the_outputs_of_the_pruned_one_before(mask):
    model, x = mlp(16, 12, 8), correlated(64, 16)
    stock = copy.deepcopy(model)
    found = wb.sparsify(model, None, "ria", *mask, calibration=x.split(16)).masks().values()
    for ours, layer, inputs in zip(found, stock[::2], (x, model[:2](x)), strict=True):
        size = layer.weight.abs()
        scores = (size / size.sum(0) + size / size.sum(1)[:, None]) * inputs.norm(dim=0) ** 0.5
        expected = greedy_mask(scores) if mask == ("2:4",) else highest(scores, size.numel() // 4)
        assert torch.equal(ours, expected)


def textbook_alps(weight, x, project):
    """In (in, out), as the paper has it, with a direct solve for each step."""
    h = x.T @ x
    h += 0.01 * h.diag().mean() * torch.eye(len(h))
    norms = h.diag().sqrt()[:, None]
    h, w = h / norms / norms.T, weight.T * norms
    support = project(w)
    d, v, rho = w * support, torch.zeros_like(w), 0.1
    for iteration in range(1, 301):
        b = torch.linalg.solve(h + rho * torch.eye(len(h)), h @ w - v + rho * d)
        d = (b + v / rho) * (now := project(b + v / rho))
        v += rho * (b - d)
        if iteration % 3 == 0:
            change, support = (now != support).sum() / now.sum(), now
            if not change:
                break
            rho *= 1.3 if change > 0.1 else 1.2 if change > 0.005 else 1.1
    support, best = project(b), torch.zeros_like(w)
    for j, own in enumerate(support.T):
        best[own, j] = torch.linalg.solve(h[own][:, own], (h @ w)[own, j])
    return (best / norms).T


@pytest.mark.parametrize("mask", [("2:4",), ("unstructured", 0.75)])
def test_alps_is_admm_and_then_least_squares_and_beats_sparsegpt(mask):
    dense, x = nn.Linear(32, 24, bias=False).double(), correlated(256, 32).double()

    def project(w):
        return greedy_mask(w.T.abs()).T if mask == ("2:4",) else highest(w.abs(), w.numel() // 4)

    def pruned(method):
        return wb.sparsify(copy.deepcopy(dense), None, method, *mask, calibration=x).finalize()

    expected = textbook_alps(dense.weight.detach(), x, project)
    torch.testing.assert_close(pruned(methods.ALPS(refinements=200)).weight, expected)
    errors = [(pruned(name)(x) - dense(x)).norm() for name in ("alps", "sparsegpt", "wanda")]
    assert errors == sorted(errors)


def penalty(z):
    return sum(z[..., list(own)].prod(-1).abs() for own in itertools.combinations(range(4), 3))


@pytest.mark.parametrize("strength", [0.05, 0.25, 2.0])
def test_the_proximal_step_is_no_worse_than_a_grid_search(strength):
    groups = torch.randn(12, 4, dtype=torch.float64)
    shares = torch.cartesian_prod(*[torch.linspace(0, 1, 15, dtype=torch.float64)] * 4)

    def cost(z, w):
        return (z - w).square().sum(-1) / 2 + strength * penalty(z)

    searched = cost(shares * groups[:, None], groups[:, None]).amin(1)
    assert (cost(proxsparse._proximal(groups, strength), groups) <= searched + 1e-9).all()


def test_proxsparse_keeps_the_first_weights_under_the_mask_that_it_learned():
    model, batches = nn.Linear(16, 8, bias=False), list(correlated(64, 16).split(32))
    start, targets = model.weight.detach().clone(), torch.randn(32, 8)
    method = methods.ProxSparse(steps=20, lr=0.02, strength=0.1, anchor=0.01)

    def loss_fn(model, batch):
        return (model(batch) - targets).square().mean()

    wb.sparsify(model, None, method, calibration=batches, loss_fn=loss_fn)
    weight = start.clone().requires_grad_()
    stock = torch.optim.Adam([weight], lr=0.02)
    for batch in batches * 10:
        stock.zero_grad()
        drift = (weight / (start + 1e-8 * start.sign()) * (weight - start)).square().sum()
        (loss_fn(lambda x: x @ weight.T, batch) + 0.01 * drift).backward()
        stock.step()
        weight.data = proxsparse._proximal(weight.data.view(-1, 4), 0.1).view(8, 16)
    assert torch.equal(model.weight, start * greedy_mask(weight.abs()))
    assert not torch.equal(model.weight != 0, greedy_mask(start.abs()))


@pytest.mark.parametrize(
    ("method", "mask", "options", "message"),
    [
        ("str", ("2:4",), {}, "It needs pattern 'unstructured'"),
        ("str", ("unstructured",), {"schedule": "cubic"}, "no target to ramp to. Use 'constant'"),
        ("str", ("unstructured",), {"optimizer": torch.optim.Rprop}, "SGD, Adam or AdamW"),
        ("ast", ("2:4",), {}, "updated by SGD. Use AdamW, or method 'sr_ste'"),
        ("proxsparse", ("4:8",), {}, "needs pattern '2:4'. For other N:M, use 'maskllm'"),
        ("alps", ("2:4",), {}, "'alps' looks at data, so it needs calibration"),
        (methods.MEST(soft=True), ("2:4",), {}, "'unstructured', or else soft=False"),
        (methods.MEST(soft=True), ("fan_in", 0.5), {"schedule": "cosine"}, "in the last quarter"),
    ],
)
def test_what_a_method_cannot_use_is_refused_with_what_it_can(method, mask, options, message):
    with pytest.raises(wb.InputError, match=message):
        layer_with(method, *mask, **options)
