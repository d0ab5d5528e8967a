"""Says which back ends can serve here: `python -m workbench.doctor`. See docs/gpu.md."""

import argparse
from collections.abc import Iterator, Sequence

import torch

from workbench import backends
from workbench._command import run_and_exit
from workbench._errors import BackendError
from workbench._table import table
from workbench._version import __version__
from workbench.backends.cuda import choice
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
    yield _tried("cpu", torch.device("cpu"))
    for name in choice.BACKENDS:
        if reason := gpu.why_none():
            yield name, "cuda", "no", reason
        else:
            yield from (
                _tried(name, torch.device("cuda", i)) for i in range(torch.cuda.device_count())
            )


def _tried(name: str, device: torch.device) -> tuple[str, str, str, str]:
    try:
        backends.resolve(name, device)
    except BackendError as error:
        return name, str(device), "no", " ".join(str(error).split())
    if name == "cpu":
        kernels = backends.load_cpu().kernels
        kind = kernels.instruction_set + " with bf16" * kernels.has_bf16_products
    else:
        kind = gpu.find(device).name
    return name, str(device), "yes", f"{kind}; passed its self-test"


def _tools() -> Iterator[tuple[str, str]]:
    for name, find in (("nvcc", toolkit.find_nvcc), ("CUTLASS", toolkit.find_cutlass)):
        try:
            yield name, str(find())
        except BackendError as error:
            yield name, str(error)


if __name__ == "__main__":
    run_and_exit(_doctor)
