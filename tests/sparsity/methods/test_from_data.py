"""snip, grasp, synflow, wanda, sparsegpt and maskllm, each against its definition."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional

import workbench as wb
from tests.oracles import greedy_mask, highest, magnitude_mask, mlp

methods = wb.methods


def cross_entropy(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1])


def classification():
    batches = [(torch.randn(8, 6).double(), torch.randint(3, (8,))) for _ in range(2)]
    return mlp(6, 5, 3).double(), batches


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def loss_of(model, batches, temperature=1):
    """As a function of the flat weights."""

    def loss(values):
        weights = {"0.weight": values[:30].view(5, 6), "2.weight": values[30:].view(3, 5)}
        logits = [torch.func.functional_call(model, weights, x) / temperature for x, _ in batches]
        return functional.cross_entropy(torch.cat(logits), torch.cat([y for _, y in batches]))

    return loss, flat(layer.weight.detach() for layer in model[::2])


def pruned_globally(model, method, sparsity=0.6, **options):
    options |= {"allocation": "global", "loss_fn": cross_entropy}
    sparsifier = wb.sparsify(model, None, method, "unstructured", sparsity, **options)
    assert all(parameter.grad is None for parameter in model.parameters())
    return flat(sparsifier.masks().values())


@pytest.mark.parametrize("method", ["snip", methods.Magnitude("saliency")])
def test_snip_is_the_sensitivity_to_a_gate(method):
    model, batches = classification()
    loss, weights = loss_of(model.requires_grad_(False), batches)
    slopes = [
        loss(weights * (1 + gate)) - loss(weights * (1 - gate))
        for gate in 1e-5 * torch.eye(45).double()
    ]
    expected = highest(torch.stack(slopes).abs(), 18)
    assert torch.equal(pruned_globally(model, method, calibration=iter(batches)), expected)


@pytest.mark.parametrize(("method", "temperature"), [("grasp", 200), (methods.GraSP(1), 1)])
def test_grasp_removes_the_highest_of_minus_w_h_g(method, temperature):
    model, batches = classification()
    loss, weights = loss_of(model, batches, temperature)
    hessian, gradient = torch.func.hessian(loss)(weights), torch.func.grad(loss)(weights)
    removed = highest(-weights * (hessian @ gradient), 27)
    assert torch.equal(pruned_globally(model, method, calibration=batches), ~removed)


def relu_chain(*widths):
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*(m for pair in pairs for m in (nn.Linear(*pair, bias=False), nn.ReLU())))


@pytest.mark.parametrize("source", ["example_inputs", "calibration"])
def test_synflow_is_the_flow_through_each_weight_rescored_each_round(source):
    model = relu_chain(6, 5, 4, 3)
    a, b, c = sizes = [layer.weight.detach().double().abs() for layer in model[::2]]
    for done in range(1, 5):
        flows = (c @ b).sum(0)[:, None] * a, c.sum(0)[:, None] * b * a.sum(1), c * (b @ a).sum(1)
        mask = highest(flat(flows), 62 - round(62 * (1 - 0.4 ** (done / 4))))
        for size, own in zip(sizes, mask.split([30, 20, 12]), strict=True):
            size *= own.view_as(size)
    signed, x = flat(layer.weight.detach() for layer in model[::2]), torch.randn(2, 6)
    options = {source: x if source == "example_inputs" else [(x, torch.tensor([0, 1]))]}
    assert torch.equal(pruned_globally(model, methods.SynFlow(4), **options), mask)
    assert torch.equal(flat(layer.weight for layer in model[::2]), signed * mask)


def test_synflow_empties_no_layer_where_one_round_does():
    def collapsed(rounds):
        torch.manual_seed(0)
        model, options = relu_chain(8, 8, 64, 64, 8, 4), {"example_inputs": torch.ones(8)}
        pruned_globally(model, methods.SynFlow(rounds), 0.99, **options)
        return [not layer.weight.any() for layer in model[::2]]

    assert not any(collapsed(100))
    with pytest.warns(wb.WorkbenchWarning, match="no weight at all: .*4.weight"):
        assert any(collapsed(1))


@pytest.mark.parametrize(
    ("pattern", "sparsity"), [("2:4", None), ("1:4", None), ("unstructured", 0.75)]
)
def test_wanda_ranks_within_rows_on_the_outputs_of_pruned_layers(pattern, sparsity):
    model, batches = mlp(16, 8, 4), list(torch.randn(2, 3, 5, 16) * torch.rand(16))
    twin, x = copy.deepcopy(model), torch.cat(batches).flatten(0, 1)
    wb.sparsify(model, None, "wanda", pattern, sparsity, calibration=batches)
    for ours, layer in zip(model[::2], twin[::2], strict=True):
        scores, size = layer.weight.detach().abs() * x.norm(dim=0), layer.in_features
        n, m = (size // 4, size) if sparsity else (int(pattern[0]), 4)
        layer.weight.data *= greedy_mask(scores, n, m)
        assert torch.equal(ours.weight, layer.weight)
        x = layer(x).tanh().detach()


@pytest.mark.parametrize("method", ["wanda", methods.SparseGPT(block_size=4)])
def test_an_unstructured_budget_that_does_not_divide_is_still_exact(method):
    model = nn.Linear(11, 7)
    wb.sparsify(model, None, method, "unstructured", 0.6, calibration=torch.randn(32, 11))
    assert model.weight.count_nonzero() == 77 - 46


def sparsegpt(weight, x, n, m, damping=0.01):
    """Optimal Brain Surgeon, with the inverse taken afresh over the columns that are left."""
    weight, hessian = weight.detach().double().clone(), x.double().T @ x.double()
    hessian += damping * hessian.diagonal().mean() * torch.eye(len(hessian))
    inverse = [hessian[j:, j:].inverse()[0] for j in range(len(hessian))]
    for j, row in enumerate(inverse):
        if j % m == 0:
            pivots = torch.stack([each[0] for each in inverse[j : j + m]])
            mask = greedy_mask(weight[:, j : j + m].square() / pivots, n, m)
        weight[:, j:] -= (weight[:, j] * ~mask[:, j % m] / row[0]).outer(row)
    return weight.float()


@pytest.mark.parametrize("block_size", [1, 8, 128])
@pytest.mark.parametrize(("n", "m"), [(2, 4), (1, 4), (3, 8)])
def test_sparsegpt_is_column_by_column_brain_surgery(n, m, block_size):
    model, x = nn.Linear(22, 6), torch.randn(64, 22) @ torch.randn(22, 22)
    dense, expected = model.weight.detach().clone(), sparsegpt(model.weight, x, n, m)
    wb.sparsify(
        model, None, methods.SparseGPT(block_size=block_size), f"{n}:{m}", calibration=x.chunk(2)
    )
    torch.testing.assert_close(model.weight, expected, atol=1e-4, rtol=1e-4)
    plain = dense * greedy_mask(dense.abs(), n, m)
    assert (x @ (model.weight - dense).T).norm() < (x @ (plain - dense).T).norm()


def test_with_uncorrelated_inputs_sparsegpt_is_wanda():
    model, x = nn.Linear(16, 8), torch.diag(0.1 + torch.rand(16))
    twin = copy.deepcopy(model)
    wb.sparsify(model, None, methods.SparseGPT(damping=0), calibration=[x])
    wb.sparsify(twin, None, "wanda", calibration=[x])
    torch.testing.assert_close(model.weight, twin.weight)


@pytest.mark.parametrize("method", ["wanda", "sparsegpt"])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_grouped_convolution_is_pruned_as_the_linears_that_it_equals(method, transposed):
    kind = nn.ConvTranspose1d if transposed else nn.Conv1d
    model, x = kind(16, 6, 3, padding=1, groups=2), torch.randn(9, 16, 7) * torch.rand(16, 1)

    def matrices():  # (outputs, position * channel) for each group
        groups = model.weight.detach().chunk(2)
        return [(w.transpose(0, 1) if transposed else w).mT.flatten(1) for w in groups]

    linears = [nn.Linear(24, 3) for _ in range(2)]
    for linear, weight, own in zip(linears, matrices(), x.chunk(2, 1), strict=True):
        linear.weight.data = weight
        patches = functional.pad(own, (1, 1)).unfold(2, 3, 1).permute(0, 2, 3, 1)
        patches = patches.flip(2) if transposed else patches
        wb.sparsify(linear, None, method, calibration=[patches.flatten(2)])
    wb.sparsify(model, None, method, calibration=[x])
    torch.testing.assert_close(matrices(), [linear.weight for linear in linears])


def test_the_inputs_inside_an_rnn_and_under_autocast_are_seen():
    model, x = nn.RNN(8, 8), torch.randn(6, 3, 8)
    hidden = model(x)[0][:-1].flatten(0, 1).detach()
    expected = greedy_mask(model.weight_hh_l0.detach().abs() * hidden.norm(dim=0))
    assert torch.equal(
        wb.sparsify(model, None, "wanda", calibration=[x]).masks()["weight_hh_l0"], expected
    )
    model, x = nn.Linear(8, 8), torch.eye(8) * torch.tensor([1e3, 1, 1, 1e3] * 2)
    with torch.autocast("cpu"):
        wb.sparsify(model, None, "wanda", calibration=[x])
    assert torch.equal(model.weight != 0, (x.sum(0) > 1).expand(8, 8))


@pytest.mark.parametrize("pattern", ["2:4", "2:4t"])
def test_maskllm_finds_a_planted_mask_with_the_weights_frozen(pattern):
    model, x = nn.Linear(8, 8, bias=False), torch.randn(64, 8)
    model.weight.data = weight = (0.5 + torch.rand(8, 8)) * torch.randn(8, 8).sign()
    planted = wb.make_mask(torch.rand(8, 8), pattern, algorithm="best")
    expected, batch = weight * planted, (x, x @ (weight * planted).T)

    def loss_fn(model, batch):
        assert torch.allclose((model.weight / weight).view(-1, 4).sum(1), torch.tensor(2.0))
        return functional.mse_loss(model(batch[0]), batch[1])

    wb.sparsify(
        model,
        None,
        methods.MaskLLM(steps=500, lr=2e-3),
        pattern,
        calibration=[batch],
        loss_fn=loss_fn,
    )
    assert torch.equal(model.weight, expected)


def test_maskllm_starts_from_its_prior():
    model, method = nn.Linear(16, 16), methods.MaskLLM(steps=0, prior=100)
    expected = magnitude_mask(model.weight, "2:4")
    wb.sparsify(model, None, method, calibration=[0], loss_fn=cross_entropy)
    assert torch.equal(model.weight != 0, expected)


def test_pruning_in_the_middle_of_a_run_leaves_the_training_state_alone():
    model, batches = classification()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    options = {"calibration": batches, "loss_fn": cross_entropy}
    sparsifier = wb.sparsify(model, optimizer, "snip", schedule={"warmup": 1}, **options)
    twin = nn.Sequential(*map(copy.deepcopy, model))
    for each, own in ((model, optimizer), (twin, torch.optim.SGD(twin.parameters(), lr=0.1))):
        cross_entropy(each, batches[0]).backward()
        own.step()
    torch.testing.assert_close(
        sparsifier.masks(), wb.sparsify(twin, None, "snip", **options).masks()
    )
    assert torch.equal(model[0].bias.grad, twin[0].bias.grad)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": []}, "holds no batch"),
        ({"calibration": 5}, "iterable of batches"),
        ({"loss_fn": "mse"}, "function of"),
        ({"loss_fn": lambda model, x: model(x)}, "one value"),
        ({"calibration": [torch.full((2, 8), torch.nan)]}, "gives nan"),
        ({"method": "wanda", "calibration": [torch.full((2, 8), torch.inf)]}, "0.weight hold NaN"),
        ({"method": "wanda", "loss_fn": lambda model, x: model[0](x)}, "multiplied by 2.weight"),
        ({"method": methods.SparseGPT(damping=0), "calibration": [torch.ones(1, 8)]}, "too alike"),
        ({"method": "maskllm", "pattern": "8:16"}, "at most 90 masks"),
    ],
)
def test_a_failure_half_way_changes_nothing(options, message):
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 4))
    before, parameters = copy.deepcopy(model.state_dict()), list(model.parameters())
    usual = {
        "method": "snip",
        "calibration": [torch.randn(4, 8)],
        "loss_fn": lambda m, x: m(x).sum(),
    }
    with pytest.raises(wb.InputError, match=message):
        wb.sparsify(model, **usual | options)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert (
        all(a is b for a, b in zip(model.parameters(), parameters, strict=True)) and model.training
    )
