"""One source for every instruction set. A missing tool is a failure: .ci/run lists the packages."""

import platform
from pathlib import Path

import pytest

from tests.processes import CHECKOUT, run
from workbench.native import parity_build
from workbench.native.build import COMMON_FLAGS
from workbench.parity_checks import program
from workbench.parity_checks.cases import CASES

pytestmark = pytest.mark.toolchains

SANITIZERS = ("-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
EMULATED = "-DWB_EMULATE_BF16"
X86 = platform.machine() == "x86_64"
BUILDS = {
    "generic": ("generic", "g++", "-march=x86-64"),
    "avx2": ("avx2", "g++", "-march=haswell"),
    "avx2, sanitized": ("avx2 with bf16", "g++", "-march=haswell", EMULATED, *SANITIZERS),
    "avx2, clang": ("avx2", "clang++", "-march=haswell"),
    "skylake": ("avx512", "g++", "-march=skylake-avx512"),
    "skylake, sanitized": ("avx512", "g++", "-march=skylake-avx512", *SANITIZERS),
    "ice lake": ("avx512", "g++", "-march=icelake-server"),
    "zen 4": ("avx512 with bf16", "g++", "-march=icelake-server", "-mavx512bf16"),
    "zen 4, clang": ("avx512 with bf16", "clang++", "-march=icelake-server", "-mavx512bf16"),
    "sapphire rapids": ("avx512", "g++", "-march=sapphirerapids"),
}
NEEDS = {
    "-march=haswell": "avx2",
    "-march=skylake-avx512": "avx512vl",
    "-march=icelake-server": "avx512_vbmi2",
    "-march=sapphirerapids": "amx_bf16",
    "-mavx512bf16": "avx512_bf16",
}


def compile_and_check(name, compiler, *flags, emulator=(), runs=True):
    """Each build runs against plain loops, and in the parity program against stock torch."""
    command = [compiler, *COMMON_FLAGS, "-fopenmp", "-Wall", "-Werror", *flags]
    run(*command, *([] if runs else ["-O0"]), "-c", CHECKOUT / "kernels/cpu/library.cpp")
    if not runs:
        pytest.skip("it compiles, but this processor cannot run it")
    run(*command, "-O1", "library.o", Path(__file__).with_name("check.cpp"), "-o", "check")
    assert run(*emulator, "./check").stdout == f"{name} agrees\n"
    sources = [CHECKOUT / "kernels/parity" / own for own in parity_build.CPU_SOURCES]
    run(*command, "-O0", "library.o", *sources, "-o", "parity")
    fitting = [case for case in CASES if not program.why_not(case)]
    assert program.run_program([*emulator, "./parity"], fitting) > 0


@pytest.mark.skipif(not X86, reason="needs an x86 compiler")
@pytest.mark.parametrize("build", BUILDS)
def test_x86(build):
    name, compiler, *flags = BUILDS[build]
    compile_and_check(name, compiler, *flags, runs=has(*filter(None, map(NEEDS.get, flags))))


def has(*features):
    return set(features) <= set(Path("/proc/cpuinfo").read_text().split())


@pytest.mark.parametrize("bf16", [False, True])
def test_neon(bf16):
    emulator = ["qemu-aarch64", "-cpu", "max", "-L", "/usr/aarch64-linux-gnu"] if X86 else []
    compiler, runs = "aarch64-linux-gnu-g++" if X86 else "g++", X86 or not bf16 or has("bf16")
    name, flags = ("neon with bf16", ["-march=armv8.2-a+fp16+bf16"]) if bf16 else ("neon", [])
    compile_and_check(name, compiler, *flags, emulator=emulator, runs=runs)


def test_sixteen_lanes_on_any_processor():
    """AVX-512's shapes and shuffles, in the compiler's portable vectors. Even -O1 would take six
    times as long to compile those."""
    flags = "-DWB_PORTABLE_16_LANES", EMULATED, "-Og", "-Wno-psabi"
    compile_and_check("generic with bf16", "g++", *flags)
