"""What would give a wrong mask or a dense model in silence."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import workbench as wb
from tests.oracles import mlp, train

X = torch.linspace(-2, 2, 64).sin().view(8, 8)


class Recomputing(nn.Module):
    """The loss is recomputed too, as a language model's often is. reentrant=None keeps it all."""

    def __init__(self, reentrant):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.reentrant = mlp(8, 16, 16), mlp(16, 16, 4), reentrant

    def run(self, function, x):
        if self.reentrant is None:
            return function(x)
        return checkpoint(function, x, use_reentrant=self.reentrant)

    def forward(self, x):
        return self.run(self.second, self.run(self.first, x).tanh())

    def loss(self, x):
        return self.run(lambda y: nn.functional.cross_entropy(y, x[:, :4].argmax(1)), self(x))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "method",
    [
        *("snip", "grasp", "wanda", "sparsegpt"),
        wb.methods.SynFlow(rounds=3),
        wb.methods.MaskLLM(steps=10, lr=0.05),
        wb.methods.Magnitude(score="saliency"),
    ],
    ids=str,
)
def test_activation_checkpointing_changes_no_mask(method, reentrant):
    options = {"calibration": [X, X.cos()], "loss_fn": Recomputing.loss, "backend": "masked"}
    plain, ours = (wb.sparsify(Recomputing(r), None, method, **options) for r in (None, reentrant))
    torch.testing.assert_close(ours.masks(), plain.masks())


@pytest.mark.parametrize("reentrant", [False, True])
def test_nor_any_channel(reentrant):
    models = [Recomputing(own) for own in (None, reentrant)]
    for model in models:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
            wb.shrink(model, X, 0.5, score="saliency", calibration=[X], loss_fn=Recomputing.loss)
    assert models[1].first[0].out_features == 8
    torch.testing.assert_close(*(model.state_dict() for model in models))


class ScheduleFree(torch.optim.Optimizer):
    """Defazio et al. 2024. The parameter is y = 0.9 x + 0.1 z, and `eval` puts x in its place."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.taken = 0

    @torch.no_grad()
    def step(self):
        self.taken += 1
        for y in self.param_groups[0]["params"]:
            z = self.state[y].setdefault("z", y.clone())
            x = (y - 0.1 * z) / 0.9
            z -= 0.1 * y.grad
            y.copy_(0.9 * x.lerp(z, 1 / self.taken) + 0.1 * z)

    def eval(self):
        for y, state in self.state.items():
            y.data.copy_((y - 0.1 * state["z"]) / 0.9)


def evaluated(method):
    model = mlp(8, 16, 4)
    optimizer = ScheduleFree(model.parameters())
    sparsifier = wb.sparsify(model, optimizer, method, "unstructured", 0.75, total_steps=12)
    train(model, optimizer, 12, X)
    optimizer.eval()
    return model, sparsifier


def test_a_schedule_free_optimizers_average_obeys_a_ramps_masks():
    model, sparsifier = evaluated("gmp")
    assert torch.equal(sparsifier.finalize()[0].weight != 0, sparsifier.masks()["0.weight"])
    assert model[0].weight.count_nonzero() == 32


@pytest.mark.parametrize(
    "ship",
    [
        lambda model, sparsifier: sparsifier.finalize(),
        lambda model, sparsifier: model.state_dict(),
        lambda model, sparsifier: wb.save_packed(model, "packed.safetensors", allow_dense=True),
        lambda model, sparsifier: wb.export_model(model, "export", X),
    ],
)
def test_weights_that_have_left_their_masks_are_not_shipped_in_silence(ship):
    model, sparsifier = evaluated("ste")
    with pytest.warns(wb.WorkbenchWarning) as caught:
        ship(model, sparsifier)
    assert "do not obey their masks: 0.weight, 2.weight" in str(caught[0].message)


def test_an_earlier_checkpoint_under_other_masks_is_no_cause_for_that():
    model = mlp(8, 16, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=5)
    sparsifier = wb.sparsify(model, optimizer, "ste", "2:4t")
    best = copy.deepcopy(model.state_dict())
    train(model, optimizer, 3, X)
    assert not torch.equal(best["0.weight"] != 0, sparsifier.masks()["0.weight"])
    model.load_state_dict(best)
    torch.testing.assert_close(sparsifier.finalize().state_dict(), best, atol=0, rtol=0)


@pytest.mark.filterwarnings("error")
def test_a_model_that_is_mostly_skipped_says_how_sparse_it_became():
    model = nn.Sequential(nn.Embedding(24, 8), nn.Linear(8, 8))
    with pytest.warns(wb.WorkbenchWarning, match=r"25.0% .* 12.5% sparse.* is 0.weight: an embed"):
        wb.sparsify(model)
    wb.sparsify(model, exclude="0")


def test_an_input_of_a_tensor_subclass_shrinks_as_a_plain_one():
    class Image(torch.Tensor):
        pass

    plain = mlp(8, 16, 4)
    ours = wb.shrink(copy.deepcopy(plain), X.as_subclass(Image), 0.5)
    assert ours[0].out_features == 8
    torch.testing.assert_close(ours.state_dict(), wb.shrink(plain, X, 0.5).state_dict())


@pytest.mark.parametrize("pattern", ["65536:2:8", "block:65536x4", "block:4x65536"])
def test_a_huge_block_on_a_small_matrix_is_one_of_the_matrixs_size(pattern):
    scores, sparsity = torch.rand(4, 8192, 16), 0.5 if "block" in pattern else None
    small = pattern.replace("65536x", "4x").replace("x65536", "x8192").replace("65536", "4")
    assert torch.equal(*(wb.make_mask(scores, own, sparsity) for own in (pattern, small)))


def test_every_mask_from_a_function_is_checked_and_not_only_the_first():
    def relapse(layer):
        return layer.choose(layer.weight.abs()) if layer.first else torch.ones_like(layer.mask)

    model = nn.Linear(16, 16)
    optimizer = torch.optim.SGD(model.parameters())
    sparsifier = wb.sparsify(model, optimizer, relapse, "2:4")
    model(torch.ones(16)).sum().backward()
    with pytest.raises(wb.InputError, match="relapse.* does not obey pattern '2:4'"):
        optimizer.step()
    assert wb.check_mask(sparsifier.masks()["weight"], "2:4")
