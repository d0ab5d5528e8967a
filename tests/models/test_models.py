import torch

from workbench.models import GPT, MLP


def test_the_gpt_cannot_see_ahead():
    model, tokens = GPT(vocab_size=10, context=8, width=16), torch.randint(9, (2, 8))
    changed = tokens.clone()
    changed[:, 5] += 1
    moved = (model(tokens) != model(changed)).any(-1).any(0)
    assert moved.tolist() == [False] * 5 + [True] * 3


def test_the_mlp_has_the_widths_asked_for():
    model = MLP(12, 3, hidden=[8, 4])
    assert [tuple(p.shape) for p in model.parameters() if p.ndim == 2] == [(8, 12), (4, 8), (3, 4)]
    assert model(torch.randn(5, 3, 4)).shape == (5, 3)
