"""The methods of docs/extending.md, as printed, do what the page says of them."""

import re

import pytest
import torch
from torch import nn

import workbench as wb
from tests.oracles import greedy_mask, mlp
from tests.project.test_manual import blocks

BLOCKS = {
    match[1]: block
    for block in blocks("docs/extending.md", "python")
    if (match := re.match(r"class (\w+)\(wb.methods", block))
}


def documented(name):
    exec(BLOCKS[name], names := {"torch": torch, "wb": wb})
    return names[name]()


def one_step(name, *mask, optimizer=torch.optim.SGD, **options):
    """The model, the optimizer, the Sparsifier, the dense weight before, and its gradient."""
    model = nn.Linear(8, 8, bias=False)
    before, optimizer = model.weight.detach().clone(), optimizer(model.parameters(), lr=0.1)
    sparsifier = wb.sparsify(model, optimizer, documented(name), *mask, **options)
    model.weight.backward(grad := torch.randn(8, 8))
    optimizer.step()
    return model, optimizer, sparsifier, before, grad


@pytest.mark.parametrize("name", BLOCKS)
def test_it_is_short_and_runs(name):
    assert len(BLOCKS[name].partition("\n\n\n")[0].splitlines()) < 25
    exec(BLOCKS["Busiest"], names := {"torch": torch, "wb": wb})
    pattern = {"Threshold": "unstructured", "Relative": "unstructured", "GroupLasso": "channel"}
    sparsifier = names["try_out"](documented(name), pattern.get(name, "2:4"), 0.5)
    sparsity = sparsifier.stats()["mask/sparsity"]
    assert sparsity > 0.25 if name == "Threshold" else sparsity == 0.5


def test_movement_keeps_the_weights_that_move_away_from_zero():
    _, _, sparsifier, before, grad = one_step("Movement")
    # Adam's first step is the rate times the sign.
    scores = 1e-3 * before.abs() - 0.01 * (grad * before).sign()
    assert torch.equal(sparsifier.masks()["weight"], greedy_mask(scores))


def test_the_threshold_takes_autograds_gradients():
    model, _, sparsifier, before, grad = one_step("Threshold", "unstructured", 0.5)
    weight, logit = before.requires_grad_(), torch.tensor(-4.0, requires_grad=True)

    def effective():
        return weight.sign() * (weight.abs() - logit.sigmoid()).relu()

    ((effective() * grad).sum() + 0.005 * logit**2).backward()
    torch.optim.SGD([weight], lr=0.1).step(), torch.optim.Adam([logit], lr=0.05).step()
    torch.testing.assert_close(sparsifier.latent()["weight"], weight.detach())
    torch.testing.assert_close(model.weight, effective())


def test_the_group_lasso_pulls_each_row_toward_zero():
    model, _, _, before, grad = one_step("GroupLasso", "channel", 0.01, total_steps=1000)
    pull = 0.01 * before / before.norm(dim=1, keepdim=True)
    torch.testing.assert_close(model.weight, before - 0.1 * (grad + pull))


def test_the_relative_choice_ignores_a_layers_scale():
    model = mlp(8, 8, 8)
    model[2].weight.data = 64 * model[0].weight.detach()
    first, second = (
        wb.sparsify(model, None, documented("Relative"), "unstructured", 0.75).masks().values()
    )
    assert torch.equal(first, second) and first.sum() == 16


def test_the_lean_backward_pass_sees_the_largest_quarter():
    model = one_step("LeanBackward")[0]
    model(x := torch.eye(8).requires_grad_()).backward(torch.eye(8))
    weight = model.weight.detach()
    assert torch.equal(x.grad, weight * (weight.abs() >= weight.abs().flatten().topk(16)[0][-1]))


def test_calm_weights_have_no_momentum_while_pruned():
    model, optimizer, _, before, grad = one_step("Calm", optimizer=torch.optim.Adam)
    expected = 0.1 * grad * greedy_mask(before.abs())
    torch.testing.assert_close(optimizer.state[model.weight]["exp_avg"], expected)
