"""Compiles the standalone parity program, against the very library that a back end loads."""

from pathlib import Path

from workbench import _paths
from workbench._errors import say
from workbench.native import cache, cuda_build
from workbench.native.build import build, find_compiler
from workbench.native.gpu import Gpu

CPU_SOURCES, CUDA_SOURCES = ("main.cpp", "cpu.cpp"), ("main.cpp", "cuda.cpp", "cuda_gemm.cpp")


def for_cpu() -> Path:
    return compile_program([*find_compiler(), "-std=c++17"], CPU_SOURCES, build())


def for_gpu(gpu: Gpu) -> Path:
    arch = cuda_build.architecture(gpu.capability)
    return compile_program(cuda_build.nvcc_command(arch), CUDA_SOURCES, cuda_build.build(arch))


def compile_program(compiler: list[str], names: tuple[str, ...], library: Path) -> Path:
    """The program finds the library by its whole path, whose name holds its own key."""
    folder = _paths.shipped("kernels") / "parity"
    command = [*compiler, *(str(folder / name) for name in names), "-Xlinker", str(library)]

    def make(program: Path) -> None:
        say("compiling the parity program (once)")
        cache.run_compiler([*command, "-o", str(program)], "It needs C++17.")

    return cache.cached(f"parity-{cache.key(command, folder.iterdir())}", make, suffix="")
