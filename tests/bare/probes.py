"""The check's small steps, each run as `python -m tests.bare.probes NAME [ARGUMENT]`."""

import ctypes
import importlib
import json
import os
import pkgutil
import sys
from pathlib import Path

import torch

import workbench
from workbench._command import run_and_exit
from workbench.backends.cuda.loading import Loader
from workbench.native import cuda_build, gpu
from workbench.tracking.environment import describe_environment

# They need W&B, Pillow or the notebooks' packages, and nothing on a GPU needs them.
_NOT_FOR_A_BARE_MACHINE = ("views", "studies", "study", "benchmarks.views", "benchmarks.plot")


def machine(path):
    found = {**describe_environment(), "gpu": None, "cuda": torch.version.cuda}
    found["cores"] = len(os.sched_getaffinity(0))
    if not gpu.why_none():
        found["gpu"] = gpu.find(torch.device("cuda")).name
    Path(path).write_text(json.dumps(found))
    print(found)


def launch():
    device = gpu.find(torch.device("cuda")).device
    assert torch.ones(4, device=device).sum() == 4


def build(arch=None):
    arch = arch or cuda_build.architecture(gpu.find(torch.device("cuda")).capability)
    print(ctypes.CDLL(str(cuda_build.build(arch))))


def self_test(subject):
    if isinstance(failure := Loader(gpu.find(torch.device("cuda"))).load(subject), str):
        sys.exit(failure)


def imports():
    def walk(package):
        for own in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            if own.name.removeprefix("workbench.") not in _NOT_FOR_A_BARE_MACHINE:
                module = importlib.import_module(own.name)
                yield from walk(module) if own.ispkg else [module]

    print(f"{len(list(walk(workbench)))} modules")


if __name__ == "__main__":
    run_and_exit(lambda words: getattr(sys.modules[__name__], words[0])(*words[1:]))
