"""A GPU's part, played by the host, so that the back ends' own code runs on CPU tensors."""

import contextlib
import functools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from tests.processes import CHECKOUT
from workbench.native import cache, cuda_build, toolkit
from workbench.native.gpu import Gpu

HERE, KERNELS = Path(__file__).parent, CHECKOUT / "kernels"
SANITIZED = "WORKBENCH_TEST_SANITIZED"
CAPABILITIES = {arch: capability for capability, arch in cuda_build.ARCHITECTURES.items()}
SHARED_KB = {"sm_80": 163, "sm_86": 99, "sm_90a": 227, "sm_100": 227}


class HostGpu(Gpu):
    def __init__(self, arch):
        self.index = SHARED_KB[arch]  # see host_launch.h
        self.device, self.name = torch.device("cpu"), f"host as {arch}"
        self.capability = CAPABILITIES.get(arch, (10, 0))
        self.in_capture = False
        self.timings = 0
        self.times = None  # if set, a function from the works to what each is said to take

    def stream(self):
        return 0

    def selected(self):
        return contextlib.nullcontext()

    def capturing(self):
        return self.in_capture

    def has_cusparselt(self):
        return True

    def wait(self):
        pass

    def interleave(self, works, rounds, repeats=1):
        self.timings += 1
        measured = super().interleave(works, min(rounds, 2))
        return [[t] * rounds for t in self.times(works)] if self.times else measured

    def mark(self):
        return time.perf_counter()

    def seconds(self, began, ended):
        return ended - began

    def generator(self):
        return torch.default_generator

    def upload(self, tensors):
        return lambda: list(tensors)

    def captured(self, work):
        return work


@functools.cache
def library(arch, sanitized=False):
    """The real sources, with host_launch.h for launch.h, and host_gemm.cu around the GEMMs."""
    arch = "sm_90a" if arch == "sm_90a" else "sm_80"
    nvcc = [*cuda_build.nvcc_command(arch), "-include", str(HERE / "host_launch.h")]
    nvcc += ["-isystem", str(toolkit.find_cutlass() / "tools/util/include"), "-w"]
    settings, headers = cuda_build.nvcc_command(arch), [*KERNELS.glob("c[ou]*/*.h")]
    of_gemm = [
        *headers,
        KERNELS / "cuda/gemm_part.cu",
        HERE / "host_launch.h",
        HERE / "host_gemm.cu",
    ]
    others = cuda_build.small_sources(KERNELS / "cuda")
    key = cache.key(settings, [*of_gemm, *others])
    flags = ["-fsanitize=address", "-fsanitize=undefined", "-fno-sanitize-recover=all", "-O1", "-g"]
    flags = [f"-Xcompiler={flag}" for flag in flags if sanitized]

    def compile_one(source, target, *extra):
        cache.run_compiler([*nvcc, *extra, "-c", str(source), "-o", str(target)], "")
        return target

    def make(path):
        with ThreadPoolExecutor(4) as pool:
            gemm = functools.partial(compile_one, HERE / "host_gemm.cu")
            jobs = [pool.submit(cache.cached, f"host-gemm-{cache.key(settings, of_gemm)}", gemm)]
            for source in others:
                target = path.with_name(f"{source.stem}.o")
                jobs.append(pool.submit(compile_one, source, target, *flags))
        objects = [f"-Xlinker={job.result()}" for job in jobs[:1]] + [j.result() for j in jobs[1:]]
        cache.run_compiler([*nvcc, *flags, "-shared", *map(str, objects), "-o", str(path)], "")

    return cache.cached(f"host-{'sanitized-' * sanitized}{key}", make)


def chosen_library(arch):
    return library(arch, SANITIZED in os.environ)
