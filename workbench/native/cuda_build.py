"""Compiles the CUDA kernels for one architecture. It needs no GPU."""

from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from workbench import _paths
from workbench._errors import BackendError, require_choice, say
from workbench.native import cache, toolkit
from workbench.native.build import find_compiler

ARCHITECTURES = {
    (8, 0): "sm_80",
    (8, 6): "sm_86",
    (8, 7): "sm_87",
    (8, 9): "sm_89",
    (9, 0): "sm_90a",
}
_ADVICE = f"The kernels need CUDA 12.9 or 13, and a g++ that it supports. {toolkit.INSTALL}"


def architecture(capability: tuple[int, int]) -> str:
    if capability not in ARCHITECTURES:
        raise BackendError(
            f"the CUTLASS kernels are for {', '.join(ARCHITECTURES.values())}, "
            "and this GPU is sm_{}{}.".format(*capability)
        )
    return ARCHITECTURES[capability]


def nvcc_command(arch: str) -> list[str]:
    require_choice("architecture", arch, ARCHITECTURES.values())
    nvcc, cutlass = toolkit.find_nvcc(), toolkit.find_cutlass()
    number = arch.removeprefix("sm_")
    return [
        str(nvcc),
        *("-ccbin", _host_compiler()),
        *("-std=c++17", "-O3", "--expt-relaxed-constexpr"),
        "-DNDEBUG",  # with assertions in it, ptxas runs the wgmma instructions one at a time
        f"-gencode=arch=compute_{number},code={arch}",
        f"-DWB_ARCH={number.rstrip('a')}",
        "-Xcompiler=-fPIC,-fvisibility=hidden,-fno-strict-aliasing",
        *("-isystem", str(cutlass / "include")),
        *("-L", str(nvcc.resolve().parents[1] / "lib")),  # where pip puts the runtime
    ]


def _host_compiler() -> str:
    """nvcc takes one program: of CXX="ccache g++" the last, and of CXX="g++ -m64" the first."""
    words = find_compiler()
    return words[0] if words[-1].startswith("-") else words[-1]


def build(arch: str) -> Path:
    """The path of the shared library, which is compiled first unless the cache holds it."""
    command = nvcc_command(arch)
    kernels = _paths.shipped("kernels")
    compilers = command[0], _host_compiler()
    versions = [cache.run_compiler([compiler, "--version"], _ADVICE) for compiler in compilers]
    key = cache.key((command, versions), [*kernels.glob("cuda/*.*"), *kernels.glob("common/*.h")])
    return cache.cached(
        f"cuda-{arch}-{key}", lambda library: _compile(command, kernels / "cuda", arch, library)
    )


def _compile(command: list[str], sources: Path, arch: str, library: Path) -> None:
    say(f"compiling the CUDA kernels for {arch} (once, about {3 if arch == 'sm_90a' else 1} min)")
    objects = {path: library.with_name(f"{path.stem}.o") for path in sorted(sources.glob("*.cu"))}
    with ThreadPoolExecutor(len(objects)) as pool:
        jobs = {
            pool.submit(
                cache.run_compiler, [*command, "-c", str(path), "-o", str(out)], _ADVICE
            ): path
            for path, out in objects.items()
        }
        for done, job in enumerate(as_completed(jobs), 1):
            job.result()
            say(f"compiled {jobs[job].name}, {done} of {len(jobs)}")
    # The runtime is linked in and hidden, so that it cannot clash with torch's.
    link = ["-shared", "-cudart=static", "-Xlinker=--exclude-libs,ALL"]
    cache.run_compiler([*command, *link, *map(str, objects.values()), "-o", str(library)], _ADVICE)
