"""The devices, back ends and dtypes that can be checked on this machine."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from workbench import backends
from workbench._errors import BackendError, InputError, require_choice, require_type
from workbench.backends.cuda import choice
from workbench.backends.cuda.tensor_cores import ELEMENTS
from workbench.native import gpu

BACKENDS = ("masked", "cpu", *choice.NAMES)
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Target(NamedTuple):
    device: torch.device
    backend: str
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.backend} on {self.device}, {str(self.dtype).removeprefix('torch.')}"


def targets(
    backend: str | None = None,
    device: torch.device | str | None = None,
    dtypes: tuple[torch.dtype, ...] = DTYPES,
) -> tuple[list[Target], dict[str, str]]:
    """Also, for each back end that cannot run, the reason. One that is named must run."""
    if backend is not None:
        require_choice("back end", backend, backends.NAMES)
    for dtype in dtypes:
        require_type("dtype", dtype, torch.dtype, "a floating-point torch.dtype")
    found, absent = [], {}
    for name in BACKENDS if backend is None else [backend]:
        kinds = [dtype for dtype in dtypes if name not in choice.NAMES or dtype in ELEMENTS]
        try:
            for place in _devices(name) if device is None else [torch.device(device)]:
                backends.resolve(name, place)
                found += [Target(place, name, dtype) for dtype in kinds]
            if not kinds:
                raise InputError(f"back end {name!r} takes only bfloat16 and float16.")
        except (BackendError, InputError) as error:
            if backend is not None:
                raise
            absent[name] = " ".join(str(error).split())
    return found, absent


def _devices(backend: str) -> Iterator[torch.device]:
    cpu = torch.device("cpu")
    own = cpu if gpu.why_none() else gpu.find(torch.device(gpu.DEVICE_TYPE)).device
    yield own if backend in choice.NAMES else cpu
    if backend in ("masked", "auto") and own != cpu:
        yield own
