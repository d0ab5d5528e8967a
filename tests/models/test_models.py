import pytest
import torch

from tests.oracles import greedy_mask
from workbench import InputError, sparsify
from workbench.models import CNN, GPT, MLP, ResNet
from workbench.nn.modules.relu2 import squared_relu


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


@pytest.mark.parametrize("compiled", [False, True])
def test_squared_relu_keeps_the_largest_two_of_each_four_features(compiled):
    block = GPT(16, context=8, width=8, depth=1, heads=1, activation="relu2_2to4").blocks[0].mlp
    x = torch.randn(2, 5, 8, requires_grad=True)
    hidden = block.up(x).relu().square()
    expected = block.down(hidden * greedy_mask(hidden.flatten(0, 1)).view_as(hidden))
    y = (torch.compile(block, backend="aot_eager", fullgraph=True) if compiled else block)(x)
    torch.testing.assert_close(
        *((t, torch.autograd.grad(t.sum(), x)) for t in (y, expected)), atol=1e-9, rtol=1e-5
    )


@pytest.mark.parametrize("density", [0.5, 0.1])
def test_the_share_of_activations_that_2to4_drops(density):
    x = torch.rand(1000, 400) - (1 - density)
    dropped = (
        1 - squared_relu(x, keep_2_of_4=True).count_nonzero() / squared_relu(x).count_nonzero()
    )
    assert float(dropped) == pytest.approx(density**2 - density**3 / 2, abs=0.002)


def test_the_default_resnet_is_resnet_20():
    model = ResNet(channels=3, classes=10)
    weighted = [p for name, p in model.named_parameters() if p.ndim > 1 and "shortcut" not in name]
    assert len(weighted) == 20
    assert round(sum(p.numel() for p in model.parameters()) / 1e6, 2) == 0.27  # He et al., table 6


@pytest.mark.parametrize("cls", [CNN, ResNet])
@pytest.mark.parametrize("size", [(28, 28), (5, 1)])
def test_a_convolutional_model_takes_any_image(cls, size):
    assert cls(2, 7, widths=[4, 6, 8, 8])(torch.randn(3, 2, *size)).shape == (3, 7)
    with pytest.raises(InputError, match="widths must hold at least 1"):
        cls(2, 7, widths=[])


@pytest.mark.parametrize("options", [{"method": "dense"}, {"layers": "*.up"}, {}], ids=str)
def test_the_2to4_activation_is_the_sparse_operand_while_its_weight_is_dense(options, products):
    block = GPT(16, context=8, width=8, depth=1, heads=1, activation="relu2_2to4").blocks[0].mlp
    model, x = torch.nn.Sequential(block), torch.randn(5, 8, requires_grad=True)
    sparsifier = sparsify(model, backend="cpu", **options)

    def results():
        y = model(x)
        return y, torch.autograd.grad(y.square().sum(), [x, *model.parameters()])

    ours, note = results(), sparsifier.report()["0.down.weight"].note or ""
    assert (
        ((8, 32) in products)
        == ("2:4 input is the sparse operand, on cpu" in note)
        == bool(options)
    )
    sparsifier.finalize()
    assert type(block.down) is torch.nn.Linear
    torch.testing.assert_close(ours, results(), atol=1e-9, rtol=1e-4)
