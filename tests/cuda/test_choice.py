"""Self-tests, `auto` and tuning, on the host. Times are dictated: nothing here measures speed."""

import json
import shutil

import pytest
import torch
from torch import nn

import workbench as wb
from tests.cuda import host
from workbench import backends
from workbench.backends import rules
from workbench.backends.cuda import choice, cutlass
from workbench.native.cuda import CudaKernels
from workbench.nn import SemiSparseLinear

CPU, B16 = torch.device("cpu"), torch.bfloat16


def sparse_layer():
    layer = nn.Linear(32, 16, dtype=B16)
    return layer, wb.sparsify(layer, pattern="2:4t")


def placed(sparsifier):
    record = sparsifier.report()["weight"]
    return record.backend, record.note


def test_auto_says_once_why_it_has_no_cutlass_and_times_the_other(pretend):
    gpu = pretend("sm_90a", compiler=False)
    with pytest.warns(
        wb.WorkbenchWarning, match="not using back end 'cutlass': nvcc was not"
    ) as said:
        layer, sparsifier = sparse_layer()
        sparse_layer()
    assert len(said) == 1
    assert placed(sparsifier) == ("cusparselt", "timed against dense at first use")
    gpu.times = lambda works: [3, 2]
    for tokens in (64, 63, 64):
        layer(torch.randn(tokens, 32, dtype=B16))
    assert gpu.timings == 1
    assert placed(sparsifier) == (
        "cusparselt",
        "timed against dense at 64 tokens, cusparselt 1.50x",
    )
    with pytest.raises(wb.BackendError, match="'cutlass' cannot run here: nvcc was not found"):
        wb.sparsify(nn.Linear(8, 8), backend="cutlass")


@pytest.mark.filterwarnings("ignore:not using back end 'cutlass'")
def test_auto_drops_what_is_slower_than_dense_for_that_size_alone(pretend):
    gpu = pretend("sm_100")
    (layer, sparsifier), x = sparse_layer(), torch.randn(500, 32, dtype=B16, requires_grad=True)
    gpu.times = lambda works: [1, 2]
    with pytest.warns(
        wb.WorkbenchWarning, match="16x32 .* stock torch: .* 8 tokens, cusparselt 0.50x"
    ):
        assert "Addmm" in layer(x[:8]).grad_fn.name()
    assert placed(sparsifier)[0] == "masked"
    gpu.times = lambda works: [2, 1]
    assert "EagerLinear" in layer(x).grad_fn.name()
    assert placed(sparsifier)[0] == "cusparselt"


@pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")
def test_a_run_time_layer_on_stock_torch_still_prunes(pretend):
    pretend("sm_100").times = lambda works: [1, 2]
    layer, x = (
        SemiSparseLinear(32, 16, dtype=B16),
        torch.randn(8, 32, dtype=B16, requires_grad=True),
    )
    results = [
        (y := own(x), *torch.autograd.grad(y.sum(), [x, layer.weight]))
        for own in (layer, SemiSparseLinear.from_dense(layer.to_dense(), backend="masked"))
    ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("call", "part"), [(0, "forward"), (1, "input gradient")])
def test_a_back_end_that_fails_its_self_test(pretend, monkeypatch, call, part):
    pretend("sm_100")
    real, calls = torch._cslt_sparse_mm, iter(range(100))
    monkeypatch.setattr(
        torch, "_cslt_sparse_mm", lambda *a, **k: real(*a, **k) + (next(calls) == call)
    )
    with pytest.warns(wb.WorkbenchWarning) as said:
        layer, sparsifier = sparse_layer()
    assert "sm_80, sm_86" in str(said[0].message) and "this GPU is sm_100" in str(said[0].message)
    assert f"'cusparselt': it failed its self-test on host as sm_100 ({part}" in str(
        said[1].message
    )
    assert placed(sparsifier)[0] == "masked" and wb.check_mask(layer.weight, "2:4t")
    with pytest.raises(wb.BackendError, match="failed its self-test"):
        SemiSparseLinear(8, 8, backend="cusparselt")


def test_auto_drops_a_back_end_that_refuses_one_size(pretend, monkeypatch):
    def refuse(matrix):
        raise RuntimeError("operation not supported")

    pretend("sm_100")
    with pytest.warns(wb.WorkbenchWarning, match="cutlass"):
        layer, sparsifier = sparse_layer()
    monkeypatch.setattr(torch, "_cslt_compress", refuse)
    x = torch.randn(8, 32, dtype=B16)
    with pytest.warns(wb.WorkbenchWarning, match=r"cusparselt failed \(operation not supported"):
        assert torch.equal(layer(x), nn.functional.linear(x, layer.weight, layer.bias))
    assert placed(sparsifier)[0] == "masked" and "not supported" in placed(sparsifier)[1]


def test_a_gpu_with_no_sparse_tensor_cores(pretend):
    pretend("sm_100").capability = (7, 5)
    with pytest.raises(wb.BackendError, match="no sparse tensor cores"):
        wb.sparsify(nn.Linear(8, 8), backend="cusparselt")


@pytest.mark.filterwarnings("ignore:not using back end 'cutlass'")
def test_what_must_wait_is_refused_inside_a_capture_and_works_after_it(pretend):
    gpu, layer = pretend("sm_100"), SemiSparseLinear(32, 16, dtype=B16)
    gpu.times, x = lambda works: [2, 1], torch.randn(64, 32, dtype=B16)
    for tokens, what in ((8, "self-test"), (64, "timing a new shape")):
        gpu.in_capture = True
        with pytest.raises(wb.BackendError, match=f"{what} waits.*once before capturing"):
            layer(x[:tokens])
        gpu.in_capture = False
        outside = layer(x[:tokens])
        gpu.in_capture = True
        assert torch.equal(layer(x[:tokens]), outside)


@pytest.mark.cuda
@pytest.mark.parametrize(("times", "winner"), [([3, 1, 2], "cutlass"), ([3, 2, 1], "cusparselt")])
def test_auto_takes_the_fastest(pretend, times, winner):
    pretend("sm_80").times = lambda works: times
    layer, sparsifier = sparse_layer()
    layer(torch.randn(8, 32, dtype=B16))
    assert placed(sparsifier)[0] == winner


@pytest.mark.cuda
@pytest.mark.parametrize("broken", ["last tile", "select", "restore"])
def test_the_self_test_reaches_every_kernel_that_training_needs(pretend, monkeypatch, broken):
    pretend("sm_80")
    real = CudaKernels._call

    def call(self, name, *arguments):
        real(self, name, *arguments)
        if (name, broken) == ("wb_gemm", "last tile") and arguments[0] == 2:
            arguments[-1][5, 5] += 1
        elif name == f"wb_{broken}":
            arguments[0][5, 5] += 1

    monkeypatch.setattr(CudaKernels, "_call", call)
    with pytest.raises(wb.BackendError, match="failed its self-test"):
        backends.resolve("cutlass", CPU)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("arch", "tiles"), [("sm_80", [0, 1, 2]), ("sm_86", [0, 2]), ("sm_90a", [0, 1, 2])]
)
def test_only_tiles_that_fit_in_shared_memory_are_offered(arch, tiles):
    assert CudaKernels(host.library(arch), host.HostGpu(arch)).tiles() == tiles


@pytest.mark.cuda
def test_the_fastest_tile_is_remembered_across_processes(pretend, monkeypatch, tmp_path):
    library, used = shutil.copy(host.library("sm_80"), tmp_path / "own.so"), []
    gemm = CudaKernels.gemm
    monkeypatch.setattr(
        CudaKernels, "gemm", lambda s, tile, *a: used.append(tile) or gemm(s, tile, *a)
    )

    def in_a_new_process(times):
        gpu = pretend("sm_80")
        monkeypatch.setattr(cutlass.cuda_build, "build", lambda arch: library)
        gpu.times, backend = lambda works: times, choice.for_device(CPU).load("cutlass")
        for _ in range(2):
            x, weight = torch.zeros(8, 128, dtype=B16), torch.zeros(128, 128, dtype=B16)
            backend.forward(x, weight, None, rules.HELD, None)
        return used[-1], gpu.timings

    assert in_a_new_process([3, 2, 1]) == (2, 1)
    assert in_a_new_process([1, 2, 3]) == (2, 0)
    (file,) = tmp_path.glob("own.*.json")
    assert json.loads(file.read_text())["format"] == 1
    file.write_text("[damaged")
    assert in_a_new_process([3, 1, 2]) == (1, 1)
