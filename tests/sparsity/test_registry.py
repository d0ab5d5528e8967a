from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import workbench as wb
from tests.oracles import mlp, pruned, train
from workbench.nn import SemiSparseLinear
from workbench.sparsity.selection import registry


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_added", [])


class MyHTTPLayer(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.kernel, self.bias = nn.Parameter(torch.randn(shape)), nn.Parameter(torch.ones(8))

    def forward(self, x):
        return x @ self.kernel.T


class Child(MyHTTPLayer):
    pass


@pytest.mark.parametrize("layer", [MyHTTPLayer, MyHTTPLayer(1, 1), "MyHTTPLayer", "my_http_layer"])
def test_a_class_an_instance_or_a_name_gets_the_default_pruning(layer):
    model = nn.Sequential(nn.Linear(8, 8), MyHTTPLayer(6, 8), Child(6, 8, 3))
    assert "add_supported_layer" in wb.sparsify(model).report()["1.kernel"].skipped
    expected = pruned(model[1].kernel, "2:4")
    wb.add_supported_layer(layer)
    assert list(wb.sparsify(model).masks()) == ["0.weight", "1.kernel", "2.kernel"]
    assert torch.equal(model[1].kernel, expected) and model[1].bias.all()
    assert (model[2].kernel.view(6, 2, 4, 3).count_nonzero(2) == 2).all()


@pytest.mark.parametrize(
    "arguments", [(3,), (None,), (int,), (b"Linear",), (len,), ("Linear", "f")]
)
def test_anything_else_is_a_type_error(arguments):
    with pytest.raises(TypeError, match="must be a"):
        wb.add_supported_layer(*arguments)


@pytest.mark.parametrize(
    "convert",
    [
        lambda t: t,
        lambda t: t.double(),
        lambda t: t.numpy().astype(np.float16),
        lambda t: t.flip(0).numpy().astype(">i2")[::-1],
    ],
)
def test_a_pruning_func(convert):
    calls = []

    def first_three(weight, m, n, algorithm, param_name):
        calls.append((weight.clone(), m, n, algorithm, param_name))
        assert not weight.requires_grad
        mask = torch.zeros_like(weight, dtype=torch.bool)
        mask[:, :3] = True
        return convert(weight.fill_(2) * mask), convert(mask)

    model = nn.Sequential(MyHTTPLayer(6, 8))
    before, optimizer = model[0].kernel.detach().clone(), torch.optim.Adam(model.parameters())
    wb.add_supported_layer(MyHTTPLayer, first_three)
    sparsifier = wb.sparsify(model, optimizer, pattern="1:4")
    assert torch.equal(calls[0][0], before) and calls[0][1:] == (4, 1, "greedy", "0.kernel")
    assert model[0].kernel.tolist() == [[2] * 3 + [0] * 5] * 6
    train(model, optimizer, 2, torch.randn(4, 8))
    assert not model[0].kernel[:, 3:].any() and len(calls) == 1
    assert "pruned by first_three" in sparsifier.report()["0.kernel"].note


def by_magnitude(weight, m, n, algorithm, param_name):
    return (result := pruned(weight, "2:4")), result != 0


@pytest.mark.parametrize("method", ["magnitude", "sr_ste"])
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_its_matrix_has_the_groups_along_the_rows(kind, method):
    results = []
    for function in (None, by_magnitude):
        torch.manual_seed(0)
        wb.add_supported_layer(model := kind(16, 6, (2, 3), groups=2), function)
        wb.sparsify(model, optimizer := torch.optim.Adam(model.parameters(), lr=0.1), method)
        train(model, optimizer, 3, torch.randn(2, 16, 4, 4))
        results.append(model.weight)
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda weight, *_: weight.zero_(), {}, r"must return \(pruned, mask\) for 1.kernel"),
        (lambda weight, *_: (weight, weight.T), {}, r"of shape \(6, 8\), not \(8, 6\)"),
        (lambda weight, *_: (weight, None), {}, "not a NoneType"),
        (by_magnitude, {"pattern": "channel", "sparsity": 0.5}, "needs an N:M pattern"),
        (by_magnitude, {"method": "static"}, "in place of method 'static'"),
    ],
)
def test_a_pruning_func_that_cannot_serve_changes_nothing(function, options, message):
    model = nn.Sequential(nn.Linear(8, 8), MyHTTPLayer(6, 8))
    wb.add_supported_layer(MyHTTPLayer, function)
    with pytest.raises(wb.InputError, match=message):
        wb.sparsify(model, **options)
    assert all(parameter.all() for parameter in model.parameters())


def test_the_nearest_class_and_then_the_latest_call_wins():
    wb.add_supported_layer(Child, lambda weight, *_: (weight, weight == weight))
    wb.add_supported_layer(MyHTTPLayer)
    assert wb.sparsify(Child(8, 8)).finalize().kernel.all()
    wb.add_supported_layer("child")
    assert wb.check_mask(wb.sparsify(Child(8, 8)).finalize().kernel)


def test_many_threads_at_once_lose_no_registration():
    classes = [type(f"Layer{i}", (MyHTTPLayer,), {}) for i in range(200)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(wb.add_supported_layer, classes))
    assert len(wb.sparsify(nn.Sequential(*(cls(2, 4) for cls in classes))).masks()) == 200


def test_a_short_reduction_axis_stays_dense():
    wb.add_supported_layer(MyHTTPLayer)
    model = nn.Sequential(nn.Linear(8, 3), MyHTTPLayer(6, 3))
    with pytest.warns(wb.WorkbenchWarning, match=r"1.kernel, of shape \(6, 3\), stays dense"):
        wb.sparsify(model)
    assert model[1].kernel.all()


@pytest.mark.parametrize(
    ("layers", "taken"), [(None, False), ("*", False), (["words", "head"], True), ("w*", True)]
)
def test_an_embedding_only_on_request(layers, taken):
    model = nn.ModuleDict({"words": nn.Embedding(10, 8), "head": nn.Linear(8, 8)})
    record = wb.sparsify(model, layers=layers).report()["words.weight"]
    assert wb.check_mask(model["words"].weight) == taken == (record.skipped is None)


def test_a_shared_weight_has_one_mask_and_counts_once():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    model[2].weight = model[0].weight
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    options = {"layers": {"*": None, "1": 0.25}, "total_steps": 8}
    sparsifier = wb.sparsify(model, optimizer, "rigl", "unstructured", 0.75, **options)
    train(model, optimizer, 8, torch.randn(4, 8))
    assert list(sparsifier.masks()) == ["0.weight", "1.weight"]
    assert sparsifier.stats()["mask/sparsity"] == 0.5


class Packed(nn.Module):
    @classmethod
    def from_dense(cls, layer):
        assert type(layer) is nn.Linear
        packed = cls()
        packed.values = layer.weight[layer.weight != 0]
        return packed


def test_finalize_converts_by_class_and_by_glob():
    model = mlp(8, 8, 8, 8).eval()
    model.append(model[0])
    weight = model[0].weight
    sparsifier = wb.sparsify(model, exclude="4", backend="cpu")
    assert sparsifier.finalize({nn.Linear: SemiSparseLinear, "2": Packed}) is model
    assert [type(layer) for layer in model[::2]] == [SemiSparseLinear, Packed, nn.Linear]
    assert model[5] is model[0] and model[0].weight is weight
    assert len(model[2].values) == 32 and not model[2].training
    assert type(wb.sparsify(nn.Linear(8, 8)).finalize(mapping={nn.Linear: Packed})) is Packed


@pytest.mark.parametrize(
    ("mapping", "message"),
    [({nn.Linear: nn.Identity}, "from_dense"), ({nn.GRU: Packed}, "matches no")],
)
def test_a_refused_mapping_leaves_the_sparsifier_at_work(mapping, message):
    model = mlp(8, 8)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(wb.InputError, match=message):
        wb.sparsify(model, optimizer).finalize(mapping)
    train(model, optimizer, 1, torch.randn(4, 8))
    assert wb.check_mask(model[0].weight)
