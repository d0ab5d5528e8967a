"""A mixture's weights of three dimensions, against each expert pruned as a Linear of its own."""

import copy

import pytest
import torch
from torch import nn

import workbench as wb
from tests.packing.hugging_face import tiny
from workbench.tracking.matrices import Frame, orientations

pytestmark = pytest.mark.filterwarnings("ignore:only .* weights can be pruned")
KINDS = {
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 48, "head_dim": 8},
}


class Experts(nn.Module):
    """A token goes to the expert that its first feature names."""

    def __init__(self, transposed):
        super().__init__()
        self.is_transposed, self.weight = transposed, nn.Parameter(torch.randn(3, 8, 16))
        self.weight.data *= torch.tensor([1.0, 5.0, 0.2])[:, None, None]
        if transposed:
            self.weight.data = self.weight.data.mT.contiguous()

    def matrices(self):
        return self.weight.mT if self.is_transposed else self.weight

    def forward(self, x):
        return torch.cat([x[x[:, 0] == e] @ own.T for e, own in enumerate(self.matrices())])


def tokens(*counts):
    x = torch.randn(sum(counts), 16) * torch.rand(16).mul(3).exp()
    x[:, 0] = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return x


def alone(matrix, method, x, options):
    layer = nn.Linear(16, 8, bias=False)
    layer.weight.data.copy_(matrix)
    wb.sparsify(layer, None, method, calibration=[x], **options)
    return layer.weight


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "options", [{"pattern": "2:4"}, {"pattern": "unstructured", "sparsity": 0.7}]
)
@pytest.mark.parametrize("method", ["magnitude", "wanda", "ria", "sparsegpt"])
def test_each_is_pruned_on_its_own_tokens(method, options, transposed):
    model, x = Experts(transposed), tokens(40, 90, 0)
    dense = model.matrices().detach().clone()
    report = wb.sparsify(model, None, method, calibration=[x[:60], x[60:]], **options).report()
    for expert, own in enumerate((method, method, "magnitude")):
        expected = alone(dense[expert], own, x[x[:, 0] == expert], options)
        torch.testing.assert_close(model.matrices()[expert], expected, rtol=1e-3, atol=1e-3)
    said = "no calibration token reached expert 2, so that is pruned by magnitude"
    assert (said in report["weight"].note) == (method != "magnitude")


@pytest.mark.parametrize("method", ["sparsegpt", "alps"])
@pytest.mark.parametrize("kind", KINDS)
def test_transformers_own_mixtures(kind, method):
    model, batch = tiny(kind, **KINDS[kind]), torch.randint(64, (8, 16))
    by_magnitude, dense = copy.deepcopy(model), model(batch).logits
    wb.sparsify(by_magnitude, exclude=["lm_head", "*router"][: 1 + (kind != "mixtral")])
    exclude = ["lm_head", "*router"][: 1 + (kind != "mixtral")]
    sparsifier = wb.sparsify(model, None, method, calibration=[batch], exclude=exclude)
    experts = {name: own for name, own in model.named_parameters() if own.ndim == 3}
    assert len(experts) == 4
    for name, weight in experts.items():
        matrices = weight if kind == "mixtral" else weight.mT
        assert ((matrices != 0).unflatten(-1, (-1, 4)).sum(-1) == 2).all()
        assert "calibration" not in sparsifier.report()[name].note
        frame = Frame.of(sparsifier.masks()[name], orientations(sparsifier)[name], None)
        assert torch.equal(torch.from_numpy(frame.mask), (matrices != 0).flatten(0, 1))
    assert (model(batch).logits - dense).norm() < (by_magnitude(batch).logits - dense).norm()


@pytest.mark.parametrize("method", ["sr_ste", "gmp", "rigl"])
def test_a_mixture_trains_and_packs(method):
    model, batch = tiny("mixtral", num_local_experts=4).train(), torch.randint(64, (4, 16))
    optimizer = torch.optim.AdamW(model.parameters())
    options = {"pattern": "unstructured", "sparsity": 0.75, "total_steps": 6, "layers": "*experts"}
    sparsifier = wb.sparsify(model, optimizer, method, allocation="uniform", **options)
    for _ in range(6):
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    assert sparsifier.stats()["mask/sparsity"] == pytest.approx(0.75, abs=0.01)
    wb.save_packed(model, "packed")
    again = wb.load_packed("packed", tiny("mixtral", num_local_experts=4))
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_an_idle_expert_that_is_a_module_falls_back_too():
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Linear(16, 8) for _ in range(2))

        def forward(self, x):
            return self.experts[0](x)

    model = Mixture()
    idle = model.experts[1].weight.detach().clone()
    report = wb.sparsify(model, None, "sparsegpt", calibration=[tokens(40)]).report()
    assert torch.equal(model.experts[1].weight, idle * wb.make_mask(idle.abs()))
    assert "pruned by magnitude" in report["experts.1.weight"].note
