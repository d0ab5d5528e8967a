"""Compiles the CPU kernels once for each source, compiler, set of flags and processor."""

import os
import platform
import shlex
import shutil
import sys
from pathlib import Path

from workbench import _paths
from workbench._errors import BackendError, say
from workbench.native import cache

COMMON_FLAGS = ("-std=c++17", "-O3", "-ffp-contract=fast", "-fvisibility=hidden")
_INSTALL = (
    "Install g++ (`apt install g++`, or `conda install cxx-compiler`), or name a compiler in CXX."
)
_ADVICE = f"The kernels need C++17 and OpenMP. {_INSTALL}"


def build(kernels: Path | None = None) -> Path:
    """The path of the shared library, which is compiled first unless the cache holds it."""
    kernels = kernels or _paths.shipped("kernels")
    command = [*find_compiler(), *COMMON_FLAGS, *_target_flags()]
    # The predefined macros spell out the compiler's version and each feature of the processor that
    # `native` turned on, which matters where different machines share one home folder.
    macros = cache.run_compiler([*command, "-dM", "-E", "-x", "c++", os.devnull], _ADVICE)
    key = cache.key(
        (command, _link_flags(), sorted(macros.splitlines())),
        [*kernels.glob("cpu/*.*"), *kernels.glob("common/*.h")],
    )

    def make(library: Path) -> None:
        say("compiling the CPU kernels (once, about 30 s)")
        source = kernels / "cpu" / "library.cpp"
        cache.run_compiler([*command, *_link_flags(), str(source), "-o", str(library)], _ADVICE)

    return cache.cached(f"cpu-{key}", make)


def find_compiler() -> list[str]:
    if named := shlex.split(os.environ.get("CXX", "")):
        if path := shutil.which(named[0]):
            return [path, *named[1:]]
        raise BackendError(f"the C++ compiler CXX={named[0]} was not found. {_INSTALL}")
    # g++ comes first because its OpenMP runtime is the one that torch has already loaded.
    for name in ("g++", "c++", "clang++"):
        if path := shutil.which(name):
            return [path]
    raise BackendError(f"no C++ compiler was found on PATH. {_INSTALL}")


def _target_flags() -> list[str]:
    arm = platform.machine().lower() in ("aarch64", "arm64")
    native = "-mcpu=native" if arm else "-march=native"
    return shlex.split(os.environ.get("WORKBENCH_CXXFLAGS") or native)


def _link_flags() -> list[str]:
    if sys.platform == "darwin":  # Apple ships no OpenMP runtime: bind to torch's when loading
        return ["-shared", "-fPIC", "-Xpreprocessor", "-fopenmp", "-undefined", "dynamic_lookup"]
    return ["-shared", "-fPIC", "-fopenmp"]
