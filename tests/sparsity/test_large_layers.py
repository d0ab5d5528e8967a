"""Large masks rest as bits, and large weights wait in a file. Neither may change a result."""

import copy

import pytest
import torch
from torch import nn

import workbench as wb
from workbench import _scratch


def model_and_batches(dtype=torch.float32):
    layers = nn.Linear(256, 256), nn.Unflatten(1, (64, 2, 2)), nn.Conv2d(64, 256, 2), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(256, 256), nn.Linear(256, 256)).to(dtype)
    return model.to(memory_format=torch.channels_last), list(torch.randn(2, 200, 256).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("method", ["magnitude", "wanda", "ria", "sparsegpt"])
def test_the_result_is_that_of_keeping_all_in_memory(method, dtype, monkeypatch):
    model, batches = model_and_batches(dtype)
    plain = copy.deepcopy(model)
    monkeypatch.setattr(_scratch, "_IN_MEMORY", 1)
    sparsifier = wb.sparsify(model, None, method, calibration=batches)
    found = model.state_dict(), sparsifier.masks(), sparsifier.stats()
    assert all(layer.is_resting for layer in sparsifier._layers.values())
    monkeypatch.setattr(_scratch, "_LEAST", 2**40)
    other = wb.sparsify(plain, None, method, calibration=batches)
    torch.testing.assert_close(
        found, (plain.state_dict(), other.masks(), other.stats()), rtol=0, atol=0
    )


def test_a_failure_in_the_last_block_leaves_the_model_as_it_was():
    class Failing(wb.methods.SparseGPT):
        def update_all(self, layers):
            yield from list(super().update_all(layers))[:-1]
            raise KeyboardInterrupt

    model, batches = model_and_batches()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(KeyboardInterrupt):
        wb.sparsify(model, None, Failing(), calibration=batches)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_model_that_writes_to_its_weight_leaves_no_trace():
    class Clamping(nn.Linear):
        def forward(self, x):
            self.weight.data.clamp_(-0.01, 0.01)
            return super().forward(x)

    model = Clamping(16, 8)
    dense = model.weight.detach().clone()
    mask = wb.sparsify(model, None, "wanda", calibration=[torch.randn(9, 16)]).masks()["weight"]
    assert torch.equal(model.weight, dense * mask)


def test_weights_in_one_buffer_are_told_apart():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    apart, batches = copy.deepcopy(model), [torch.randn(30, 8)]
    for layer, part in zip(model, torch.stack([own.weight.data for own in model]), strict=True):
        layer.weight.data = part
    for own in (model, apart):
        wb.sparsify(own, None, "sparsegpt", calibration=batches)
    torch.testing.assert_close(model.state_dict(), apart.state_dict(), rtol=0, atol=0)


def test_a_full_disk_is_named(monkeypatch):
    monkeypatch.setattr(_scratch, "_IN_MEMORY", 1)
    monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: open("/dev/full", "w+b", 0))  # noqa: PTH123, SIM115
    model, batches = model_and_batches()
    with pytest.raises(wb.TrainingError, match="No space left on device. Set TMPDIR"):
        wb.sparsify(model, None, "sparsegpt", calibration=batches)
