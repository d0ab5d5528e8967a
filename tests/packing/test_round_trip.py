import copy
import re
import tracemalloc
from pathlib import Path

import pytest
import torch
from torch import nn

import workbench as wb
from tests.packing import by_the_docs
from tests.packing.models import EveryFeature, Tied, bits, holding, mlp, raw
from tests.processes import CHECKOUT
from workbench.nn import SemiSparseLinear, swap_linear_with_semi_sparse_linear
from workbench.packing import sparse
from workbench.surgery.resize import plan_resize

FILE = Path("model.safetensors")
STORED = Path(__file__).parent / "stored" / "format-1.safetensors"
DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.float8_e4m3fn, torch.float8_e5m2fnuz, torch.complex64, torch.complex128),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint32),
]


class Conv1D(nn.Module):
    """As Hugging Face's, which stores (in, out)."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs))


def round_trip(model, fresh, **options):
    """Checks the library's reader and the docs' against the model. Returns the file's manifest."""
    before = bits(model)
    wb.save_packed(model, FILE, **options)
    assert wb.load_packed(FILE, fresh) is fresh
    assert bits(fresh) == bits(model) == before
    assert by_the_docs.read(FILE) == {key: data for key, (_, _, data) in before.items()}
    return by_the_docs.take_apart(FILE)[0]


def share_of_dense(model):
    wb.save_packed(model, FILE)
    return FILE.stat().st_size / sum(t.nbytes for t in model.state_dict().values())


def multiplied_by_masks(model, **options):
    """Pruned as `weight * mask` does it, which makes half of the zeros negative."""
    masks = wb.sparsify(copy.deepcopy(model), backend="masked", **options).masks()
    for name, mask in masks.items():
        model.get_parameter(name).data.mul_(mask)
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Linear(37, 11),
        lambda: nn.Conv2d(8, 4, 3).to(memory_format=torch.channels_last),
        lambda: nn.Conv3d(12, 6, 2, groups=2),
        lambda: nn.ConvTranspose2d(16, 6, (3, 2), groups=2),
        lambda: nn.LSTM(8, 12, num_layers=2, bidirectional=True),
        lambda: nn.TransformerEncoderLayer(16, 2, 32).bfloat16(),
        lambda: Conv1D(16, 12),
    ],
)
def test_every_kind_of_layer(make):
    assert round_trip(multiplied_by_masks(make()), make())["sparse"]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_bit_of_every_dtype(dtype):
    content = torch.randint(256, (40, 45, dtype.itemsize), dtype=torch.uint8)
    content[torch.rand(40, 45) < 0.8] = 0
    content[0, :3, -1] = 0x80  # -0.0, or the least integer
    content[1, :, 1:] = 0xFF  # NaNs, each with a payload
    weight = content.view(dtype)[..., 0]
    tensors = {"a": weight, "b": weight.T, "scalar": weight[1, 0], "empty": weight[:, :0]}
    fresh = holding(**{name: torch.empty(t.shape, dtype=dtype) for name, t in tensors.items()})
    assert round_trip(holding(**tensors), fresh)["sparse"].keys() == {"a", "b"}


def test_buffers_and_odd_views():
    def make():
        model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16))
        model.register_buffer("causal", torch.rand(64, 64) < 0.05)
        model.register_buffer("zeros", torch.zeros(300))
        model.register_buffer("overlapping", model[1].running_var[4:])
        model.register_buffer("conjugate", torch.randn(3, dtype=torch.complex64).conj())
        model.register_buffer("scratch", torch.randn(3), persistent=False)
        return model

    model = multiplied_by_masks(make())
    model(torch.randn(5, 16))
    assert round_trip(model, make())["sparse"].keys() == {"0.weight", "causal", "zeros"}


def test_a_dense_model_is_refused_and_thin_groups_are_not():
    layer = nn.Linear(16, 16)
    layer.register_buffer("causal", torch.ones(16, 16).tril())
    layer.weight.data[0, 0] = layer.bias.data[:] = 0
    with pytest.raises(wb.InputError, match="the model is dense.*allow_dense"):
        wb.save_packed(layer, FILE)
    assert not list(Path().iterdir())
    round_trip(layer, copy.deepcopy(layer).requires_grad_(False), allow_dense=True)
    layer = nn.Linear(16, 16)
    layer.weight.data *= torch.tensor([0, 0, 0, 0, 0, 0, 1, 0, 1, 0, 0, 1, 0, 1, 1, 0])
    assert round_trip(layer, nn.Linear(16, 16))["sparse"]


@pytest.mark.parametrize(
    ("make", "pattern", "sparsity", "most"),
    [
        (lambda: nn.Linear(256, 256), "2:4", None, 0.54),
        (lambda: nn.Linear(256, 256), "2:4t", None, 0.54),
        (lambda: nn.Conv2d(128, 64, 3), "2:4", None, 0.54),
        (lambda: nn.ConvTranspose2d(128, 64, 3), "2:4", None, 0.54),
        (lambda: Conv1D(256, 256), "2:4", None, 0.54),
        (lambda: nn.Linear(256, 256), "unstructured", 0.9, 0.15),
    ],
)
def test_the_size_of_the_whole_file_even_with_negative_zeros(make, pattern, sparsity, most):
    assert share_of_dense(multiplied_by_masks(make(), pattern=pattern, sparsity=sparsity)) <= most


@pytest.mark.parametrize(
    ("pattern", "sparsity"), [("unstructured", 0.99), ("block:4x4", 0.9), ("channel", 0.75)]
)
def test_a_very_sparse_weight_takes_little_more_than_its_values(pattern, sparsity):
    layer = nn.Linear(256, 256, bias=False)
    wb.sparsify(layer, pattern=pattern, sparsity=sparsity, backend="masked")
    assert share_of_dense(layer) < 1 - sparsity + 0.006


def test_packing_needs_less_memory_than_twice_the_weight():
    weight = torch.randn(512, 512) * (torch.rand(512, 512) < 0.5)
    tracemalloc.start()  # which sees NumPy's arrays
    try:
        sparse.unpack(sparse.pack(weight, 0))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert weight.nbytes / 2 < peak < 2 * weight.nbytes


def test_a_tied_weight_is_stored_once_and_stays_as_it_was():
    model, fresh = Tied(), Tied()
    embedding = raw(model.embedding.weight)
    wb.sparsify(model, backend="masked")
    assert round_trip(model, fresh)["tied"] == {"head.weight": "embedding.weight"}
    assert "head.weight" not in by_the_docs.take_apart(FILE)[1]
    assert fresh.head.weight is fresh.embedding.weight and raw(fresh.head.weight) == embedding
    round_trip(model, Tied(tie=False))


def test_a_live_sparsifier_changes_neither_the_file_nor_the_load():
    def training():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        sparsifier = wb.sparsify(model, optimizer, "sr_ste", backend="cpu")
        model(torch.randn(8, 16)).sum().backward()
        optimizer.step()
        return model, sparsifier

    (model, sparsifier), (other, others) = training(), training()
    round_trip(model, other)
    assert torch.equal(others.latent()["0.weight"], model[0].weight)
    wb.save_packed(copy.deepcopy(sparsifier.finalize()), "final.safetensors")
    assert Path("final.safetensors").read_bytes() == FILE.read_bytes()


def test_memory_layout_does_not_change_the_file():
    model = multiplied_by_masks(nn.Sequential(nn.Conv2d(8, 8, 3), nn.Conv2d(3, 2, 2)), layers="0")
    wb.save_packed(model, FILE)
    wb.save_packed(model.to(memory_format=torch.channels_last), "other.safetensors")
    assert Path("other.safetensors").read_bytes() == FILE.read_bytes()


@pytest.mark.parametrize("algorithm", ["largest_abs_values_greedy", "largest_values_greedy"])
def test_a_run_time_layer_is_stored_as_the_weight_that_it_computes_with(algorithm):
    layer = SemiSparseLinear(32, 16, bias=False, algorithm=algorithm)
    before = bits(layer)
    wb.save_packed(layer, FILE)
    stock = wb.load_packed(FILE, nn.Linear(32, 16, bias=False))
    assert torch.equal(stock.weight.T, layer(torch.eye(32))) and bits(layer) == before
    if "abs" in algorithm:
        again = wb.load_packed(FILE, SemiSparseLinear(32, 16, bias=False))
        assert torch.equal(again(torch.eye(32)), stock.weight.T)
    else:  # to which a zero is larger than a negative weight that it kept
        with pytest.raises(wb.InputError, match="would prune weight further"):
            wb.load_packed(FILE, layer)


def test_a_run_time_layer_does_not_prune_the_embedding_that_it_is_tied_to():
    model, fresh = (
        swap_linear_with_semi_sparse_linear(Tied(), {"head": SemiSparseLinear}) for _ in range(2)
    )
    with pytest.warns(wb.WorkbenchWarning, match="head.weight is stored unpruned"):
        round_trip(model, fresh, allow_dense=True)


def test_a_shrunk_model_resizes_a_fresh_one_and_gives_it_the_bias_that_it_gained():
    model, fresh = (nn.Linear(8, 6, bias=False).double() for _ in range(2))
    entry = {"shapes": {"weight": [6, 3], "bias": [6]}, "sizes": {"in_features": 3}}
    plan_resize(model, {"format": 1, "modules": {"": entry}}).apply()
    nn.init.normal_(model.bias)
    first = round_trip(model, fresh)
    assert fresh.in_features == 3 and round_trip(fresh, model) == first


def test_a_file_of_format_1_still_opens():
    assert bits(wb.load_packed(STORED, EveryFeature())) == bits(EveryFeature(rows=10).fill())


def test_the_examples_of_the_docs():
    page = (CHECKOUT / "docs/export.md").read_text()
    for example in re.findall("```python\n(.*?)```", page, re.DOTALL):
        exec(example, {"torch": torch, "wb": wb})
    assert f"| {Path('layer.safetensors').stat().st_size / 4 / 256**2:.1%} |" in page


def test_a_failed_save_leaves_the_old_file(monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    FILE.write_bytes(b"old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(wb.InputError, match="cannot write model.safetensors: No space"):
        wb.save_packed(EveryFeature().fill(), FILE)
    assert list(Path().iterdir()) == [FILE] and FILE.read_bytes() == b"old"


@pytest.mark.parametrize(("path", "cause"), [(".", "it is a folder"), ("no/such", "No such file")])
def test_a_path_that_cannot_be_written(path, cause):
    with pytest.raises(wb.InputError, match=cause):
        wb.save_packed(EveryFeature().fill(), path)


class WithNotes(nn.Linear):
    def get_extra_state(self):
        return {"note": 1}


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: mlp().state_dict(), "model must be a torch.nn.Module"),
        (lambda: nn.LazyLinear(4), "weight is not initialised"),
        (lambda: nn.Linear(4, 4, device="meta"), "weight is on the meta device"),
        (lambda: WithNotes(4, 4), "_extra_state is a dict"),
        (lambda: holding(w=torch.eye(4).to_sparse()), "w is a sparse, quantized or nested"),
    ],
)
def test_a_model_that_has_no_plain_tensors_is_refused(make, cause):
    with pytest.raises(wb.InputError, match=cause):
        wb.save_packed(make(), FILE)
    with pytest.raises(wb.InputError, match=cause):
        wb.load_packed(STORED, make())
