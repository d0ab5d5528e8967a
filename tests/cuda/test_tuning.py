"""The GEMM's tiles and their tuner, on the host. Times are dictated."""

import ctypes
import shutil

import pytest
import torch

import workbench as wb
from tests.cuda import host
from tests.oracles import integers, magnitude_mask
from workbench.backends import rules
from workbench.backends.cuda.cutlass import CutlassBackend
from workbench.native import cuda

pytestmark = pytest.mark.cuda
B16 = torch.bfloat16


@pytest.fixture
def kernels(tmp_path):
    """A library of its own, since the tuner's choices are kept beside it."""
    path = shutil.copy(host.library("sm_90a"), tmp_path / "own.so")
    return cuda.CudaKernels(path, host.HostGpu("sm_90a"))


def spoil(kernels, monkeypatch, tiles, how):
    real = kernels.gemm

    def gemm(tile, packed, x, bias, y):
        if tile not in tiles or how == "one entry":
            real(tile, packed, x, bias, y)
        if tile in tiles and how == "one entry":
            y[-1, 5] *= -1

    monkeypatch.setattr(kernels, "gemm", gemm)


@pytest.mark.parametrize("how", ["one entry", "writes nothing"])
@pytest.mark.parametrize("wrong", [0, 3])
def test_a_wrong_tile_is_dropped_however_fast(kernels, monkeypatch, wrong, how):
    spoil(kernels, monkeypatch, {wrong}, how)
    kernels.gpu.times = lambda works: [work.args[0] != wrong for work in works]
    backend, weight = CutlassBackend(kernels, kernels.tiles()), integers(130, 200, most=1)
    weight = (weight * magnitude_mask(weight)).to(B16)
    x = integers(9, 200, most=1).to(B16)
    with pytest.warns(wb.WorkbenchWarning, match=f"tile {wrong} is wrong") as said:
        backend.forward(torch.zeros_like(x), weight, None, rules.HELD, None)
    assert len(said) == 1
    for own in (backend, CutlassBackend(kernels, kernels.tiles())):  # the second reads the file
        y = own.forward(x, weight, None, rules.HELD, None)
        assert torch.equal(y.float(), x.float() @ weight.float().T)
    assert kernels.gpu.timings == 1


@pytest.mark.filterwarnings("ignore:.*is wrong for a")
def test_no_right_tile_is_an_error(kernels, monkeypatch):
    spoil(kernels, monkeypatch, kernels.tiles(), "writes nothing")
    zeros = torch.zeros(8, 8, dtype=B16)
    with pytest.raises(wb.BackendError, match="every tile of cutlass is wrong"):
        CutlassBackend(kernels, kernels.tiles()).forward(zeros, zeros, None, rules.HELD, None)


def test_tuning_leaves_torchs_generator_alone(kernels):
    zeros, before = torch.zeros(8, 8, dtype=B16), torch.get_rng_state()
    CutlassBackend(kernels, kernels.tiles()).forward(zeros, zeros, None, rules.HELD, None)
    assert kernels.gpu.timings == 1 and torch.equal(torch.get_rng_state(), before)


def test_cutlasss_scheduler_takes_the_swizzle(kernels):
    library, x, taken = ctypes.CDLL(str(kernels.path)), torch.empty(4096, 4096, dtype=B16), []
    library.check_arguments_only(1)
    for tile in kernels.tiles():
        kernels.gemm(tile, x, x, None, x)
        taken.append(ctypes.c_int.in_dll(library, "last_swizzle").value)
    assert taken == [1, 1, 1, 1, 8, 8, 8]


def test_a_refused_tma_descriptor_is_an_error(kernels):
    """One token, so that a stride beyond TMA's reach is harmless to anything else."""
    x = torch.ones(1, 128, dtype=B16)
    packed, y = kernels.pack(x, cuda.BY_MAGNITUDE, B16), torch.zeros_like(x)
    with pytest.raises(wb.BackendError, match="refused a TMA descriptor"):
        kernels.gemm(0, packed, x.as_strided(x.shape, (2**40, 1)), None, y)
    assert not y.any()
    kernels.gemm(0, packed, x, None, y)
    assert y[0, 0] == 64
