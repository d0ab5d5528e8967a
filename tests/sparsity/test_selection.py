import copy

import pytest
import torch
from torch import nn

import workbench as wb
from tests.oracles import mlp, pruned, train
from workbench.nn import SemiSparseLinear


def skips(sparsifier):
    return {name: record.skipped for name, record in sparsifier.report().items()}


class Tagged(nn.Linear):
    pass


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Conv1D(nn.Module):
    """Stores (in, out), as GPT-2's layer of this name does."""

    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight.clone())


def test_layers_are_found_by_type_and_every_skip_has_its_reason():
    model = nn.Module()
    model.xyzzy, model.thin = nn.Linear(16, 8), nn.Linear(3, 8)
    model.tagged, model.own = Tagged(8, 8), Doubling(8, 8)
    model.odd, model.semi = nn.Bilinear(4, 4, 4), SemiSparseLinear(8, 8)
    with pytest.warns(wb.WorkbenchWarning, match=r"thin.weight, of shape \(8, 3\), stays dense"):
        sparsifier = wb.sparsify(model, backend="cpu")
    report = sparsifier.report()
    assert {name: (r.backend, r.sparsity) for name, r in report.items() if not r.skipped} == {
        "xyzzy.weight": ("cpu", 0.5),
        "tagged.weight": ("cpu", 0.5),
        "own.weight": ("masked", 0.5),
    }
    assert "3 entries" in report["thin.weight"].skipped
    assert "no rule to prune Bilinear" in report["odd.weight"].skipped
    assert "prunes itself" in report["semi.weight"].skipped
    assert "own.weight 2:4 masked 50.0% Doubling has its own forward" in " ".join(
        str(report).split()
    )
    x = torch.randn(2, 8)
    torch.testing.assert_close(model.own(x), 2 * (x @ model.own.weight.T + model.own.bias))
    assert isinstance(model.tagged, Tagged)


def test_globs_and_settings_for_each_layer():
    model = nn.ModuleDict({"body": mlp(16, 16, 16, 16), "head": nn.Linear(16, 4)})
    layers = {"body": None, "body.2.weight": "1:4", "*.4": {"pattern": "1:8"}}
    report = wb.sparsify(copy.deepcopy(model), layers=layers).report()
    assert [r.sparsity for r in report.values()] == [0.5, 0.75, 0.875, 0]
    assert report["head.weight"].skipped == "not selected"
    sparsifier = wb.sparsify(model, exclude=["head", "*.[02]"])
    assert list(sparsifier.masks()) == ["body.4.weight"]


def test_a_tied_weight_is_pruned_only_on_request():
    model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 16), nn.Linear(16, 32))
    model[2].weight = model[0].weight
    assert "tied: 0.weight = 2.weight" in skips(wb.sparsify(model))["0.weight"]
    assert model[0].weight.all()
    assert list(wb.sparsify(model, layers=["1", "2"]).masks()) == ["0.weight", "1.weight"]
    assert wb.check_mask(model[0].weight) and model[2].weight is model[0].weight


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("method", ["magnitude", "sr_ste"])
def test_a_convolution_is_pruned_along_its_input_channels(method, layout):
    model = nn.Conv2d(16, 16, 3).to(memory_format=layout)
    optimizer = torch.optim.Adam(model.parameters())
    sparsifier = wb.sparsify(model, optimizer, method)
    train(model, optimizer, 5, torch.randn(2, 16, 5, 5))
    torch.save(model.state_dict(), "state.pt")
    weight = torch.load("state.pt")["weight"]
    for first in range(0, 16, 4):
        assert (weight[:, first : first + 4].count_nonzero(dim=1) == 2).all()
    assert sparsifier.stats()["mask/sparsity"] == 0.5


@pytest.mark.parametrize("outputs", [8, 12])
def test_a_weight_stored_transposed(outputs):
    weight = torch.randn(8, outputs)
    model = Conv1D(weight)
    optimizer = torch.optim.SGD(model.parameters())
    wb.sparsify(model, optimizer, "ste")
    optimizer.step()
    assert torch.equal(model.weight.T, pruned(weight.T, "2:4"))


@pytest.mark.parametrize("method", ["magnitude", "ste", "sr_ste"])
def test_attention_computes_with_the_masks(method):
    model, x = nn.MultiheadAttention(16, 2), torch.randn(5, 2, 16)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    sparsifier = wb.sparsify(model, optimizer, method, backend="cpu")
    for _ in range(3):
        model(x, x, x)[0].sum().backward()
        optimizer.step()
    by_hand = nn.MultiheadAttention(16, 2)
    weights = {name: pruned(weight, "2:4") for name, weight in sparsifier.latent().items()}
    assert list(weights) == ["in_proj_weight", "out_proj.weight"]
    by_hand.load_state_dict({**model.state_dict(), **weights})
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(x, x, x), by_hand(x, x, x))


def test_given_masks_are_the_first_ones():
    model = mlp(8, 8, 8)
    mask = wb.make_mask(torch.rand(8, 8), "2:4")
    wb.sparsify(model, masks={"0.weight": mask})
    assert torch.equal(model[0].weight != 0, mask) and wb.check_mask(model[2].weight)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": "hed"}, "unknown layer 'hed'. Did you mean 'head'"),
        ({"exclude": ["x*"]}, "unknown layer 'x"),
        ({"layers": []}, "selects nothing"),
        ({"exclude": "*"}, "no layer to prune"),
        ({"layers": {"head": {"patern": "1:4"}}}, "Did you mean 'pattern'"),
        ({"method": "srste"}, "Did you mean 'sr_ste'"),
        ({"method": wb.methods.STE}, "a name, or an object"),
        ({"method": "ste", "optimizer": None}, "needs the optimizer"),
        ({"optimizer": torch.optim.SGD(nn.Linear(4, 4).parameters())}, "holds none"),
        ({"sparsity": 0.9}, "contradicts"),
        ({"total_steps": 0}, "at least 1"),
        ({"masks": {"head.weight": torch.ones(4, 8)}}, "does not obey"),
        ({"masks": {"head.weight": torch.ones(8, 4)}}, "has shape"),
        ({"masks": {"head": torch.ones(4, 8)}}, "Did you mean 'head.weight'"),
        ({"method": wb.methods.Magnitude(lambda w: w[:4])}, "score of body.weight"),
    ],
)
def test_a_refused_call_changes_nothing(options, message):
    model = nn.ModuleDict({"head": nn.Linear(8, 4), "body": nn.Linear(8, 8)})
    optimizer, before = torch.optim.SGD(model.parameters()), copy.deepcopy(model.state_dict())
    with pytest.raises(wb.InputError, match=message):
        wb.sparsify(model, **{"optimizer": optimizer, "backend": "cpu", **options})
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert type(model["head"]) is nn.Linear and not optimizer._optimizer_step_pre_hooks
