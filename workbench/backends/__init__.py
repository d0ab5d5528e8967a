"""The back ends, and the choice among them. Private: users name a back end with a string."""

import functools

import torch

from workbench._errors import BackendError, require_choice, warn
from workbench.backends import rules
from workbench.backends.cpu import CpuBackend
from workbench.backends.cuda import choice
from workbench.backends.cuda.loading import Loader
from workbench.backends.masked import MASKED, MaskedBackend
from workbench.native import gpu
from workbench.native.build import build
from workbench.native.cpu import CpuKernels

NAMES = ("auto", "cpu", *choice.NAMES, "masked")


def check_name(name: str) -> None:
    require_choice("back end", name, NAMES)


def on_gpu(name: str, device: torch.device) -> bool:
    """Whether `name` means a GPU back end on this device."""
    return gpu.serves(device) and name not in ("cpu", "masked")


def on_tensor_cores(name: str, device: torch.device) -> bool:
    """Whether it may mean one for 2:4."""
    return gpu.serves(device) and name not in ("cpu", "masked", choice.FOR_BLOCKS)


def resolve(name: str, device: torch.device, rule: str | None = rules.HELD) -> MaskedBackend:
    """The back end that serves `name` for tensors on `device`. Only `auto` ever falls back.

    On a GPU, what `auto` means depends on the weight's rule: see `rules.of`.
    """
    check_name(name)
    if name == "masked":
        return MASKED
    if on_gpu(name, device):
        return choice.for_device(device).for_masks(name, rule)
    if name in choice.NAMES:
        reason = gpu.why_none() or f"the weight is on {device}; move the model to the GPU first"
        raise BackendError(f"back end {name!r} needs CUDA, and {reason}. 'auto' runs anywhere.")
    if device.type != "cpu":
        if name == "auto":
            is_amd = device.type == "cuda" and torch.cuda.is_available()
            return _load_amd(device) if is_amd else MASKED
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
def _load_amd(device: torch.device) -> MaskedBackend:
    """None of our products is for ROCm, but Triton runs there."""
    index = torch.cuda.current_device() if device.index is None else device.index
    return Loader(gpu.Gpu(index)).unaccelerated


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
