"""The back ends, and the choice among them. Private: users name a back end with a string."""

import functools

import torch

from workbench._errors import BackendError, InputError, require_choice, warn
from workbench.backends.cpu import CpuBackend
from workbench.backends.masked import MaskedBackend
from workbench.native.build import build
from workbench.native.cpu import CpuKernels

NAMES = ("auto", "cpu", "masked")
MASKED = MaskedBackend()


def check_name(name: str) -> None:
    if name in ("cutlass", "cusparselt", "cuda"):
        raise InputError(
            f"back end {name!r} needs CUDA, and this version has no CUDA kernels. "
            f"Choices: {', '.join(NAMES)}."
        )
    require_choice("back end", name, NAMES)


def resolve(name: str, device: torch.device) -> MaskedBackend:
    """The back end that serves `name` for tensors on `device`. Only `auto` ever falls back."""
    check_name(name)
    if name == "masked" or (name == "auto" and device.type != "cpu"):
        return MASKED
    if device.type != "cpu":
        raise BackendError(f"back end 'cpu' cannot serve a weight on {device}; use 'auto'.")
    loaded = _load_cpu()
    if isinstance(loaded, CpuBackend):
        return loaded
    if name == "cpu":
        raise BackendError(f"back end 'cpu' cannot run here: {loaded}")
    _announce_fallback(loaded)
    return MASKED


def load_cpu() -> CpuBackend:
    backend = resolve("cpu", torch.device("cpu"))
    assert isinstance(backend, CpuBackend)
    return backend


@functools.cache
def _load_cpu() -> CpuBackend | str:
    """The back end, or why there is none."""
    try:
        backend = CpuBackend(CpuKernels(build()))
        backend.self_test()
    except BackendError as error:
        return str(error)
    return backend


@functools.cache
def _announce_fallback(reason: str) -> None:
    warn(f"using the masked back end, which is no faster than dense, because {reason}")
