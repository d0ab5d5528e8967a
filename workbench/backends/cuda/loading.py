"""Loads the back ends of one GPU, each past its self-test."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from workbench._errors import warn
from workbench.backends import triton
from workbench.backends.cuda import probation
from workbench.backends.cuda.cusparselt import CusparseltBackend
from workbench.backends.cuda.cutlass import CutlassBackend
from workbench.backends.masked import MASKED, MaskedBackend
from workbench.backends.triton import step
from workbench.backends.triton.block import BlockBackend
from workbench.native.gpu import Gpu

HOOKS = "hooks"


class HooksOnly(step.StepBackend):
    """Stock torch's products, with the work around a step fused."""

    build_id = staticmethod(triton.build_id)

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu

    @classmethod
    def load(cls, gpu: Gpu) -> "HooksOnly":
        triton.require()
        return cls(gpu)

    def test_own_kernels(self) -> None:
        step.self_test(self.gpu.device)


SUBJECTS: dict[str, Any] = {
    HOOKS: HooksOnly,
    **{cls.name: cls for cls in (CutlassBackend, CusparseltBackend, BlockBackend)},
}


class Loader:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._loaded: dict[str, Any] = {}

    def load(self, subject: str, again: bool = False) -> Any:
        """The back end, or a string that says why there is none. `again` repeats its self-test."""
        if again or subject not in self._loaded:
            self.gpu.require_not_capturing("a back end's self-test")
            self._loaded[subject] = loaded = attempt(lambda: self._tested(subject, again))
            if not isinstance(loaded, str):
                loaded.fused = subject == HOOKS or self.unaccelerated is not MASKED
        return self._loaded[subject]

    @functools.cached_property
    def unaccelerated(self) -> MaskedBackend:
        """For a layer whose products run on stock torch."""
        if isinstance(hooks := self.load(HOOKS), str):
            warn(f"masks are kept in plain torch, which is slower than our Triton kernels: {hooks}")
            return MASKED
        return hooks

    def _tested(self, subject: str, again: bool) -> Any:
        backend = SUBJECTS[subject].load(self.gpu)
        if probation.is_inline():
            test_here(backend, self.gpu)
            return backend
        return probation.failure(subject, backend.build_id(), self.gpu, again) or backend


def test_here(backend: Any, gpu: Gpu) -> None:
    with gpu.selected(), torch.autocast(gpu.device.type, enabled=False), torch.no_grad():
        backend.test_own_kernels()
        gpu.wait()


def attempt(work: Callable[[], Any]) -> Any:
    """The result, or as a string what went wrong. A full GPU is no fault of a back end."""
    try:
        return work()
    except (torch.OutOfMemoryError, Warning):
        raise
    except Exception as error:  # Triton's errors have no base in common with torch's
        return str(error) or type(error).__name__
