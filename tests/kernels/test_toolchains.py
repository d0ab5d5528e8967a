"""One source for every instruction set. A missing tool is a failure: .ci/run lists the packages."""

import platform
from pathlib import Path

import pytest

from tests.processes import CHECKOUT, run
from workbench.native.build import COMMON_FLAGS

pytestmark = pytest.mark.toolchains

SOURCES = [*sorted(CHECKOUT.glob("kernels/cpu/*.cpp")), Path(__file__).with_name("check.cpp")]
SANITIZERS = ("-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
X86 = platform.machine() == "x86_64"
BUILDS = {
    "generic": ("generic", "g++", "-march=x86-64"),
    "avx2": ("avx2", "g++", "-march=haswell"),
    "avx2, sanitized": ("avx2", "g++", "-march=haswell", *SANITIZERS),
    "avx2, clang": ("avx2", "clang++", "-march=haswell"),
    "skylake": ("avx512", "g++", "-march=skylake-avx512"),
    "skylake, sanitized": ("avx512", "g++", "-march=skylake-avx512", *SANITIZERS),
    "ice lake": ("avx512", "g++", "-march=icelake-server"),
    "ice lake, clang": ("avx512", "clang++", "-march=icelake-server"),
}
NEEDS = {"haswell": "avx2", "skylake-avx512": "avx512vl", "icelake-server": "avx512_vbmi2"}


def compile_check(compiler, *flags):
    run(compiler, *COMMON_FLAGS, "-fopenmp", "-Wall", "-Werror", *flags, *SOURCES, "-o", "check")


@pytest.mark.skipif(not X86, reason="needs an x86 compiler")
@pytest.mark.parametrize("build", BUILDS)
def test_x86(build):
    name, compiler, target, *flags = BUILDS[build]
    compile_check(compiler, target, *flags)
    feature = NEEDS.get(target.removeprefix("-march="), "sse2")
    if feature not in Path("/proc/cpuinfo").read_text().split():
        pytest.skip(f"{build} compiles, but this processor lacks {feature} to run it")
    assert run("./check").stdout == f"{name} agrees\n"


def test_neon():
    compile_check("aarch64-linux-gnu-g++" if X86 else "g++")
    emulator = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"] if X86 else []
    assert run(*emulator, "./check").stdout == "neon agrees\n"
