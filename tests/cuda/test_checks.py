"""`cutlass`'s self-test fails when any one of its kernels is wrong."""

import pytest
import torch

import workbench as wb
from tests.cuda import host
from workbench.backends.cuda import checks
from workbench.backends.cuda.cutlass import CutlassBackend
from workbench.native import cuda

pytestmark = pytest.mark.cuda


def skip_it(call, name, *arguments):
    pass


def spoil_the_output(call, name, *arguments):
    call(name, *arguments)
    arguments[2 if name == "wb_mvue" else -1][5, 5] += 8


def use_another_seed(call, name, *arguments):
    call(name, *arguments[:5], arguments[5] + 1, *arguments[6:])


def spoil_fp32_under_a_held_mask(call, name, weight, *rest):
    wrong = weight.dtype == torch.float32 and rest[4] == cuda.NON_ZEROS
    call(name, weight * 2 if wrong else weight, *rest)


def count_negative_zeros(call, name, weight, *rest):
    tiny = torch.where(weight.signbit() & (weight == 0), 2**-20, weight)
    call(name, tiny if rest[4] == cuda.NON_ZEROS else weight, *rest)


def backend_with(kernel, fault, monkeypatch):
    kernels = cuda.CudaKernels(host.library("sm_90a"), host.HostGpu("sm_90a"))
    call = kernels._call
    monkeypatch.setattr(
        kernels, "_call", lambda *a: fault(call, *a) if a[0] == kernel else call(*a)
    )
    return CutlassBackend(kernels, kernels.tiles())


@pytest.mark.parametrize(
    ("kernel", "fault", "part"),
    [
        ("wb_repair", skip_it, "a write outside the mask"),
        ("wb_mvue", spoil_the_output, "MVUE, "),
        ("wb_gradient", spoil_the_output, "MVUE's weight gradient"),
        ("wb_pack_estimate", use_another_seed, "MVUE's weight gradient"),
        ("wb_pack", spoil_fp32_under_a_held_mask, "a held mask, torch.float32"),
        ("wb_pack", count_negative_zeros, "a held mask"),
    ],
)
def test_a_wrong_kernel(kernel, fault, part, monkeypatch):
    kernels = backend_with(kernel, fault, monkeypatch).kernels
    with pytest.raises(wb.BackendError, match=f"failed its self-test .*{part}"):
        checks.check_cutlass(CutlassBackend(kernels, [0]))


def test_every_tile_is_forced_and_none_is_timed(monkeypatch):
    used = set()
    backend = backend_with("wb_gemm", lambda call, *a: used.add(a[1]) or call(*a), monkeypatch)
    backend.test_own_kernels()
    assert (used, backend.gpu.timings) == (set(range(7)), 0)
