import pytest
import torch
from torch import nn

import workbench as wb
from tests.oracles import train
from workbench import backends
from workbench.native.cpu import CpuKernels
from workbench.nn import SemiSparseLinear


def trains_masked_with_one_warning(reason):
    model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128), SemiSparseLinear(128, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.warns(wb.WorkbenchWarning, match=reason) as said:
        sparsifier = wb.sparsify(model, optimizer, "sr_ste", "2:4t")
        train(model, optimizer, 2, torch.randn(4, 128))
    assert len(said) == 1
    assert sparsifier.report()["0.weight"].backend == "masked"
    assert wb.check_mask(model[0].weight, "2:4t")
    with pytest.raises(wb.BackendError, match=reason):
        wb.sparsify(nn.Linear(8, 8), backend="cpu")


def test_no_compiler(unloaded, monkeypatch, tmp_path):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    trains_masked_with_one_warning("no C.. compiler.*apt install g")


def test_a_kernel_that_fails_its_self_test(unloaded, monkeypatch):
    product = CpuKernels.product
    monkeypatch.setattr(CpuKernels, "product", lambda *arguments: product(*arguments) + 1)
    trains_masked_with_one_warning(r"failed their self-test \(forward\)")


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("cutlass", wb.BackendError, "needs CUDA"),
        ("cusparselt", wb.BackendError, "needs CUDA"),
        ("cpus", wb.InputError, "Did you mean 'cpu'"),
    ],
)
def test_a_back_end_that_is_not_there(name, error, message):
    with pytest.raises(error, match=message):
        wb.sparsify(nn.Linear(8, 8), backend=name)


def test_on_an_amd_gpu_auto_runs_masked(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.version, "cuda", None)
    assert backends.resolve("auto", torch.device("cuda", 0)) is backends.MASKED
    with pytest.raises(wb.BackendError, match=r"'cutlass' needs CUDA.*built without CUDA"):
        backends.resolve("cutlass", torch.device("cuda", 0))


def test_a_named_back_end_always_runs_and_says_where_it_cannot(products):
    model = nn.ModuleList([nn.Linear(8, 8), nn.LSTMCell(8, 8), nn.Linear(8, 8).double()])
    report = wb.sparsify(model, backend="cpu").report()
    model[0](torch.randn(1, 8))
    assert products == [(1, 8)]
    assert [(record.backend, record.note) for record in report.values()] == [
        ("cpu", None),
        ("masked", "no kernel for LSTMCell"),
        ("masked", "no kernel for LSTMCell"),
        ("masked", "no kernel for torch.float64"),
    ]
