import copy
import pickle

import pytest
import torch
from torch import nn

import workbench as wb
from tests.oracles import mlp, pruned, train
from workbench.nn import SemiSparseLinear
from workbench.nn import swap_linear_with_semi_sparse_linear as swap
from workbench.nn import swap_semi_sparse_linear_with_linear as swap_back


class Tagged(nn.Linear):
    tag = "mine"


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_the_root_can_be_swapped():
    layer = nn.Linear(16, 16)
    assert swap(layer, {"": SemiSparseLinear}) is layer and type(layer) is SemiSparseLinear
    assert type(swap_back(layer)) is nn.Linear


def test_an_existing_optimizer_and_hook_go_on_working():
    model, calls = mlp(8, 8, 4), []
    optimizer, before = torch.optim.Adam(model.parameters()), model[0].weight.detach().clone()
    model[0].register_forward_hook(lambda *_: calls.append(1))
    swap(model, {"0": SemiSparseLinear})
    train(model, optimizer, 1, torch.randn(4, 8))
    assert model[0].weight is optimizer.param_groups[0]["params"][0]
    assert (model[0].weight != before).all() and calls == [1]
    assert type(model[2]) is nn.Linear
    assert list(model.state_dict()) == list(mlp(8, 8, 4).state_dict())


def test_a_trivial_subclass_stays_itself():
    model, x = swap(nn.Sequential(Tagged(8, 8)), {"0": SemiSparseLinear}), torch.randn(2, 8)
    for layer in (model[0], pickle.loads(pickle.dumps(model))[0], copy.deepcopy(model)[0]):
        assert isinstance(layer, SemiSparseLinear) and layer.tag == "mine"
        torch.testing.assert_close(layer(x), x @ pruned(layer.weight).T + layer.bias)
    assert type(swap_back(model)[0]) is Tagged


@pytest.mark.parametrize(
    ("entry", "options", "message"),
    [
        ({"frist": SemiSparseLinear}, {}, "unknown layer 'frist'. Did you mean 'first'"),
        ({"norm": SemiSparseLinear}, {}, "a LayerNorm, not a Linear"),
        ({"own": SemiSparseLinear}, {}, "Doubling has its own forward"),
        ({"attention.out_proj": SemiSparseLinear}, {}, "reads this weight itself"),
        ({"own": nn.Linear}, {}, "must be SemiSparseLinear, SemiSparseActivationLinear or"),
        ({}, {"algorithm": "largest"}, "unknown algorithm"),
        ({}, {"backend": "gpu"}, "unknown back end"),
    ],
)
def test_a_refused_swap_changes_nothing(entry, options, message):
    model = nn.Module()
    model.first, model.own, model.norm = nn.Linear(8, 8), Doubling(8, 8), nn.LayerNorm(8)
    model.attention = nn.MultiheadAttention(8, 2)
    with pytest.raises(wb.InputError, match=message):
        swap(model, {"first": SemiSparseLinear, **entry}, **options)
    assert type(model.first) is nn.Linear


def test_an_empty_config_is_refused():
    with pytest.raises(wb.InputError, match="empty"):
        swap(mlp(8, 8), {})


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("backend", ["cpu", "masked"])
@pytest.mark.parametrize("mode", ["train", "eval", "eval and no_grad"])
@pytest.mark.parametrize("stacked", [False, True])
def test_a_transformer_never_bypasses_the_swapped_layers(stacked, mode, backend):
    dense = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    dense = nn.TransformerEncoder(dense, 2) if stacked else dense
    names = [name for name, _ in dense.named_modules() if "linear" in name]
    reference = copy.deepcopy(dense)
    for name in names:
        weight = reference.get_submodule(name).weight
        weight.data = pruned(weight)
    model = swap(copy.deepcopy(dense), dict.fromkeys(names, SemiSparseLinear), backend=backend)
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.set_grad_enabled(mode != "eval and no_grad"):
        ours, expected, unpruned = (
            m.train(mode == "train")(x, src_key_padding_mask=padding)[~padding]
            for m in (model, reference, dense)
        )
    torch.testing.assert_close(ours, expected)
    assert (ours - unpruned).abs().max() > 0.01
