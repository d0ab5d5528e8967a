"""Says which back ends can serve here: `python -m workbench.doctor`. See docs/gpu.md."""

import argparse
import functools
from collections.abc import Iterator, Sequence

import torch

from workbench import backends
from workbench._command import run_and_exit
from workbench._errors import BackendError
from workbench._table import table
from workbench._version import __version__
from workbench.backends.cuda import choice, loading
from workbench.native import cuda_build, gpu, toolkit

__all__: list[str] = []


def _doctor(words: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "python -m workbench.doctor",
        description="Builds and self-tests each back end, and says why any cannot serve here.",
    )
    parser.add_argument(
        "--build",
        metavar="ARCH",
        help="only compile the CUDA kernels, with no need of a GPU, and print the library's path; "
        f"one of: {', '.join(cuda_build.ARCHITECTURES.values())}",
    )
    if (arch := parser.parse_args(words).build) is not None:
        print(cuda_build.build(arch))
        return
    print(f"workbench {__version__}, torch {torch.__version__}\n", flush=True)
    print(table([("back end", "device", "serves", "note"), *_back_ends()]))
    print(f"\n{table(list(_tools()))}")


def _back_ends() -> Iterator[tuple[str, str, str, str]]:
    yield "masked", "any", "yes", "stock torch; no faster than dense"
    yield _cpu()
    for name in (loading.HOOKS, *choice.NAMES):
        if torch.cuda.is_available():
            yield from (_tested(name, index) for index in range(torch.cuda.device_count()))
        else:
            yield name, "cuda", "no", str(gpu.why_none())


def _cpu() -> tuple[str, str, str, str]:
    try:
        kernels = backends.load_cpu().kernels
    except BackendError as error:
        return "cpu", "cpu", "no", " ".join(str(error).split())
    kind = kernels.instruction_set + " with bf16" * kernels.has_bf16_products
    return "cpu", "cpu", "yes", f"{kind}; passed its self-test"


def _tested(name: str, index: int) -> tuple[str, str, str, str]:
    """Afresh, whatever the cache remembers. Of these, only the hooks run under ROCm."""
    own = _loader(index).gpu
    reason = None if name == loading.HOOKS else gpu.why_none()
    if isinstance(loaded := reason or _loader(index).load(name, again=True), str):
        return name, str(own.device), "no", " ".join(loaded.split())
    return name, str(own.device), "yes", f"{own.name}; passed its self-test"


@functools.cache
def _loader(index: int) -> loading.Loader:
    return loading.Loader(gpu.Gpu(index))


def _tools() -> Iterator[tuple[str, str]]:
    for name, find in (("nvcc", toolkit.find_nvcc), ("CUTLASS", toolkit.find_cutlass)):
        try:
            yield name, str(find())
        except BackendError as error:
            yield name, str(error)


if __name__ == "__main__":
    run_and_exit(_doctor)
