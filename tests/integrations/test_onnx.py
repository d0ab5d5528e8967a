from pathlib import Path

import pytest
import torch
from torch import nn

import workbench as wb
from tests.packing.hugging_face import tiny
from tests.processes import TINY
from workbench.export import _export
from workbench.nn import SemiSparseActivationLinear, SemiSparseLinear

pytestmark = pytest.mark.frameworks


def run_onnx(path, *inputs):
    import onnxruntime

    session = onnxruntime.InferenceSession(str(path))
    feed = {own.name: x.numpy() for own, x in zip(session.get_inputs(), inputs, strict=True)}
    return torch.from_numpy(session.run(None, feed)[0])


def test_the_command_keeps_the_zeros_and_takes_any_batch():
    import onnx

    run = wb.train(*TINY)
    _export([str(run.path), "--onnx", "--out", "out"])
    model, tokens = run.model(), torch.randint(256, (3, 5))
    torch.testing.assert_close(
        run_onnx("out/model.onnx", tokens), model(tokens), rtol=1e-4, atol=1e-4
    )
    stored = [
        torch.tensor(onnx.numpy_helper.to_array(own))
        for own in onnx.load("out/model.onnx").graph.initializer
    ]
    for name in run.masks():
        weight = model.get_parameter(name)
        assert any(torch.equal(own, weight) or torch.equal(own, weight.T) for own in stored)
    _export([str(run.path), "--out", "out", "--overwrite"])
    assert not Path("out/model.onnx").exists()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_hugging_face_model(dtype):
    model, tokens = tiny("llama", initializer_range=0.02).to(dtype), torch.randint(64, (2, 8))
    wb.sparsify(model, exclude="lm_head")
    report = wb.export_model(model, "out", {"input_ids": tokens}, onnx=True)
    assert ("is in float32" in repr(report)) == (dtype == torch.bfloat16)
    other = torch.randint(64, (3, 5))
    expected = model.float()(other).logits
    torch.testing.assert_close(run_onnx("out/model.onnx", other), expected, rtol=1e-3, atol=1e-3)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv1d(8, 16, 3), nn.BatchNorm1d(16)
        self.attention, self.out = nn.MultiheadAttention(16, 2, batch_first=True), nn.Linear(16, 8)

    def forward(self, x):
        x = self.norm(self.convolution(x)).transpose(1, 2)
        return self.out(self.attention(x, x, x)[0])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("dynamo", [True, False])
def test_a_live_model_gives_stock_operators(dynamo):
    model, x = Mixed().eval(), torch.randn(2, 8, 10)
    wb.sparsify(model, torch.optim.SGD(model.parameters()), "sr_ste", backend="cpu")
    torch.onnx.export(model, (x,), "live.onnx", dynamo=dynamo)
    torch.testing.assert_close(run_onnx("live.onnx", x), model(x), rtol=1e-4, atol=1e-4)
    assert "model.onnx" in wb.export_model(model, "out", x, onnx=True).written


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("kind", [Mixed, SemiSparseLinear, SemiSparseActivationLinear])
def test_so_does_torch_export(kind, strict):
    model, x = (
        (Mixed().eval(), torch.randn(2, 8, 10))
        if kind is Mixed
        else (kind(16, 8), torch.randn(8, 16))
    )
    if kind is Mixed:
        wb.sparsify(model, backend="cpu")
    program = torch.export.export(model, (x,), strict=strict)
    assert {getattr(node.target, "namespace", "aten") for node in program.graph.nodes} == {"aten"}
    torch.testing.assert_close(program.module()(x), model(x), rtol=1e-4, atol=1e-4)
