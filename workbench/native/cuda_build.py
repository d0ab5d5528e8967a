"""Compiles the CUDA kernels for one architecture. It needs no GPU."""

import os
import re
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import torch

from workbench import _paths
from workbench._errors import BackendError, require_choice, say
from workbench.native import cache, memory, toolkit
from workbench.native.build import find_compiler

ARCHITECTURES = {
    (8, 0): "sm_80",
    (8, 6): "sm_86",
    (8, 7): "sm_87",
    (8, 9): "sm_89",
    (9, 0): "sm_90a",
}
_ADVICE = f"The kernels need CUDA 12.9 or 13, and a g++ that it supports. {toolkit.INSTALL}"
_PART = "gemm_part.cu"
# For sm_90a and for the rest: the shapes in gemm.h, and what compiling a part takes at most.
_HOPPER_PARTS, _OTHER_PARTS = (5, 10 * 2**30), (4, 3 * 2**30)
# ptxas says with these, and still succeeds, that it has serialised wgmma or ignored setmaxnreg.
_LOST_SPEED = re.compile(r"^ptxas .*(?:\(C75\d\d\)|wgmma|setmaxnreg).*", re.MULTILINE)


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
        # With assertions, ptxas runs the wgmma instructions one at a time. tensor_maps.h stands in
        # for the one that matters.
        "-DNDEBUG",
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


def small_sources(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*.cu") if path.name != _PART)


def count_parts(arch: str, cores: int, free_bytes: int) -> int:
    """How many compilers share the GEMMs. One core is left to the small sources."""
    shapes, each = _HOPPER_PARTS if arch == "sm_90a" else _OTHER_PARTS
    return max(1, min(shapes, cores - 1, free_bytes // each))


def compile_object(command: list[str], source: Path, target: Path) -> None:
    said = cache.run_compiler([*command, "-c", str(source), "-o", str(target)], _ADVICE)
    if found := _LOST_SPEED.search(said):
        raise BackendError(
            f"{source.name} compiled to code that would be slow: {found[0][:300]}\n{_ADVICE}"
        )


def _compile(command: list[str], sources: Path, arch: str, library: Path) -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    parts = count_parts(arch, cores, memory.free_bytes(torch.device("cpu")))
    say(f"compiling the CUDA kernels for {arch} (once, about {4 if arch == 'sm_90a' else 1} min)")
    # The slow ones start first.
    units: dict[str, tuple[Path, list[str]]] = {
        f"GEMMs {part + 1}": (sources / _PART, [f"-DWB_PART={part}", f"-DWB_PARTS={parts}"])
        for part in range(parts)
    }
    units |= {path.name: (path, []) for path in small_sources(sources)}
    objects = [library.with_name(f"{index}.o") for index in range(len(units))]
    with ThreadPoolExecutor(cores) as pool:
        jobs = {
            pool.submit(compile_object, [*command, *flags], source, target): name
            for (name, (source, flags)), target in zip(units.items(), objects, strict=True)
        }
        for done, job in enumerate(as_completed(jobs), 1):
            job.result()
            say(f"compiled {jobs[job]}, {done} of {len(jobs)}")
    # The runtime is linked in and hidden, so that it cannot clash with torch's.
    link = ["-shared", "-cudart=static", "-Xlinker=--exclude-libs,ALL"]
    cache.run_compiler([*command, *link, *map(str, objects), "-o", str(library)], _ADVICE)
