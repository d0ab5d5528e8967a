"""The real libraries, read with NVIDIA's tools; and the host's, under the sanitizers."""

import ctypes
import re
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.cuda import host
from tests.processes import CHECKOUT, python, run
from workbench.backends.cuda.cutlass import CutlassBackend
from workbench.benchmarks.gpu_cases import SIZES
from workbench.native import cuda, parity_build, toolkit
from workbench.parity_checks import program
from workbench.parity_checks.cases import CASES

pytestmark = pytest.mark.cuda
SPARSE_INSTRUCTIONS = {"sm_80": r"HMMA\.SP\.16832\.F32", "sm_90a": r"HGMMA\.SP\.64x\d+x32\.F32"}
SHAPES = {"sm_80": 4, "sm_90a": 5}


@pytest.fixture(scope="module", params=SPARSE_INSTRUCTIONS)
def built(request):
    said = python("-m", "workbench.doctor", "--build", request.param)
    return request.param, Path(said.stdout.splitlines()[-1])


def dump(library, option):
    tool = toolkit.find_tool("cuobjdump")
    return run(tool, option, library, NVDISASM_PATH=toolkit.find_tool("nvdisasm").parent).stdout


def test_no_kernel_spills(built):
    usage = re.findall(r"REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", dump(built[1], "-res-usage"))
    assert len(usage) == 2 * SHAPES[built[0]] + 12 + 9 + 4 + 4  # pack, select, repair, MVUE
    assert set(usage) == {("0", "0")}


def test_the_machine_code(built):
    arch, library = built
    sass = dump(library, "-sass")
    assert set(re.findall(r"code for (\w+)", sass)) == {arch}
    assert not re.search(r"\b(LDL|STL)\b", sass)
    functions = sass.split("Function : ")[1:]
    gemms = [code for code in functions if code.startswith("_ZN7cutlass")]
    assert all(re.search(SPARSE_INSTRUCTIONS[arch], code) for code in gemms)
    assert sorted(".F32.BF16" in code for code in gemms) == sorted([False, True] * SHAPES[arch])
    assert arch != "sm_90a" or sum("HGMMA.SP.64x256x32" in code for code in gemms) == 2
    packs = [code for code in functions if "barrier_kernel" in code.split()[0]]
    assert len(packs) == 12 + 2
    for code in packs:  # the one narrow access is the block's flag, for W and for W^T
        narrow = re.findall(r"\b(?:LDG|STG)\.E(?![.\w]*\.(?:64|128))[.\w]*", code)
        assert narrow == ["STG.E.U8"] * (1 if "PackEstimate" in code.split()[0] else 2)


def test_the_library_stands_alone(built):
    symbols = run("nm", "--dynamic", "--defined-only", built[1]).stdout
    declared = re.findall(r"char\* (wb_\w+)\(", (CHECKOUT / "kernels/cuda/api.h").read_text())
    assert set(declared) == set(re.findall(r" T (\w+)", symbols))
    assert not re.search("libcud|torch", run("readelf", "--dynamic", built[1]).stdout)


def test_a_launch_that_the_runtime_refuses_is_an_error(built):
    """As far as it goes with no GPU. Where there is one, no device has this number."""
    kernels = cuda.CudaKernels(built[1], host.HostGpu(built[0]))
    with pytest.raises(wb.BackendError, match=r"wb_pack failed .*(driver|device)"):
        kernels.pack(torch.zeros(8, 8), cuda.BY_MAGNITUDE, torch.bfloat16)
    with pytest.raises(wb.BackendError, match=r"wb_tiles failed .*(driver|device)"):
        kernels.tiles()


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_90a"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_cutlass_can_implement_every_product_of_the_benchmark(arch, dtype):
    kernels, width = cuda.CudaKernels(host.library(arch), host.HostGpu(arch)), SIZES.width
    weights = [*SIZES.shapes, (3 * width, width), (width, width)]
    weights += [shape[::-1] for shape in weights]  # for the input gradient
    products = [(tokens, *shape) for shape in weights for tokens in (SIZES.tokens, 1, 7)]
    products += [
        (rows, *x) for rows, k in SIZES.shapes for x in ((SIZES.tokens, k), (k, SIZES.tokens))
    ]
    switch = ctypes.CDLL(str(kernels.path)).check_arguments_only
    switch(1)
    try:
        for tile in kernels.tiles():
            backend = CutlassBackend(kernels, [tile])
            for tokens, *shape in products:
                weight = torch.empty(shape, dtype=dtype)
                packed = torch.empty(cuda.packed_bytes(*shape), dtype=torch.uint8)
                x, bias = weight.new_empty(tokens, shape[1]), weight.new_empty(shape[0])
                assert backend.product(x, packed, weight, bias).shape == (tokens, shape[0])
        for rows, columns in weights:
            packed = torch.empty(cuda.packed_bytes(rows, SIZES.tokens), dtype=torch.uint8)
            x = torch.empty(SIZES.tokens, columns, dtype=dtype)
            assert kernels.gradient(packed, rows, x).shape == (rows, columns)
    finally:
        switch(0)


def test_cutlass_is_really_asked():
    kernels = cuda.CudaKernels(host.library("sm_80"), host.HostGpu("sm_80"))
    x = torch.zeros(7, 128, dtype=torch.bfloat16)
    with pytest.raises(wb.BackendError, match="CUTLASS cannot implement"):
        kernels.gemm(0, kernels.pack(x, cuda.NON_ZEROS, x.dtype), x, None, torch.empty_like(x))


@pytest.mark.parametrize("arch", SPARSE_INSTRUCTIONS)
def test_the_parity_program_on_the_stand_in(arch):
    compiler = [
        "g++",
        "-std=c++17",
        "-Wall",
        "-Werror",
        "-include",
        str(host.HERE / "host_device.h"),
    ]
    sources = [CHECKOUT / "kernels/parity" / name for name in parity_build.CUDA_SOURCES]
    run(*compiler, *sources, host.library(arch), "-o", "parity")
    fitting = [case for case in CASES if not program.why_not(case)]
    assert program.run_program(["./parity"], fitting, on_gpu=True) > 0


def test_the_real_parity_program_gets_as_far_as_the_driver():
    command = [parity_build.for_gpu(host.HostGpu("sm_80"))]
    with pytest.raises(wb.BackendError, match=r"status 1: .*(driver|device)"):
        program.run_program(command, CASES[:1], on_gpu=True)


def sanitized(*arguments, status=0):
    """Python under AddressSanitizer, so that each of torch's own buffers has guarded edges."""
    names = ("libasan.so", "libstdc++.so")
    preload = " ".join(run("g++", f"-print-file-name={name}").stdout.strip() for name in names)
    for arch in SPARSE_INSTRUCTIONS:
        host.library(arch, sanitized=True)
    settings = {"LD_PRELOAD": preload, "ASAN_OPTIONS": "detect_leaks=0", host.SANITIZED: 1}
    return python(*arguments, status=status, **settings)


def test_the_kernels_under_the_sanitizers():
    chosen = "test_pack or any_layout or unaligned or cannot_see or estimate or training_matches"
    said = sanitized("-m", "pytest", CHECKOUT / "tests/cuda", "-qsx", "-m", "cuda", "-k", chosen)
    assert int(re.search(r"(\d+) passed", said.stdout)[1]) > 300


def test_the_sanitizers_see_one_byte_too_many():
    script = """
import torch
from tests.cuda import host
from workbench.native import cuda
kernels = cuda.CudaKernels(host.chosen_library("sm_80"), host.HostGpu("sm_80"))
short = torch.empty(cuda.packed_bytes(8, 8) - 1, dtype=torch.uint8)
kernels.pack(torch.zeros(8, 8), cuda.BY_MAGNITUDE, torch.bfloat16, short)
"""
    assert "heap-buffer-overflow" in sanitized("-c", script, status=1).stderr
