"""Tests that take `site` run on the host's stand-in, or under `make gpu-check` on the real GPU."""

import importlib
import os
from dataclasses import dataclass

import pytest
import torch

from tests.cuda import host, host_cusparselt
from workbench import BackendError, backends
from workbench.backends import triton
from workbench.backends.cuda import choice, cutlass, loading
from workbench.backends.masked import MASKED
from workbench.backends.triton.block import BlockBackend
from workbench.native import gpu

ON_GPU = "WORKBENCH_TEST_GPU" in os.environ
HOST_SITES = [
    pytest.param(("cusparselt", "sm_100"), id="cusparselt"),
    pytest.param(("cutlass", "sm_80"), id="cutlass-sm_80", marks=pytest.mark.cuda),
    pytest.param(("cutlass", "sm_90a"), id="cutlass-sm_90a", marks=pytest.mark.cuda),
]
GPU_SITES = [pytest.param((name, None), id=name, marks=pytest.mark.gpu) for name in choice.BACKENDS]
_passed_self_test = {}
_LOADS_HOOKS = loading.Loader.unaccelerated


@pytest.fixture
def _interpreter_can_loop(monkeypatch):
    """Triton 3.6's takes `int` of a loop's bound, an array of one, which numpy 2.4 refuses."""
    if triton.why_none() is None and importlib.import_module("triton").__version__[:4] == "3.6.":
        interpreter = importlib.import_module("triton.runtime.interpreter")
        patch = interpreter._patch_lang_tensor

        def mended(tensor, scope):
            patch(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

        monkeypatch.setattr(interpreter, "_patch_lang_tensor", mended)


@pytest.fixture
def pretend(monkeypatch, _interpreter_can_loop):
    """pretend(arch): from here on the CPU is such a GPU, on which nothing has been loaded yet.

    Self-tests run in this process, where a test can break them. The hooks are `fused` only on
    request, since Triton's interpreter is slow. It also gets bf16 wrong, so the `triton` back end
    is taken on trust: test_blocks.py runs its self-test in fp16.
    """

    def start(arch, compiler=True, fused=False):
        own = host.HostGpu(arch)

        def build(arch):
            if not compiler:
                raise BackendError("nvcc was not found.")
            return host.chosen_library(arch)

        monkeypatch.setattr(gpu, "DEVICE_TYPE", "cpu")
        monkeypatch.setattr(gpu, "why_none", lambda: None)
        monkeypatch.setattr(gpu, "find", lambda device: own)
        monkeypatch.setattr(cutlass.cuda_build, "build", build)
        monkeypatch.setenv("WORKBENCH_SELF_TEST", "inline")
        monkeypatch.setattr(loading.Loader, "unaccelerated", _LOADS_HOOKS if fused else MASKED)
        monkeypatch.setattr(BlockBackend, "test_own_kernels", lambda self: None)
        choice.for_device.cache_clear()
        return own

    with host_cusparselt.registered():
        yield start
    choice.for_device.cache_clear()


@dataclass
class Site:
    backend: str
    gpu: gpu.Gpu
    products: list  # the padded (rows, tokens) of each sparse GEMM so far

    def put(self, *tensors, dtype=None):
        """Leaves of their own on the device."""
        return [t.detach().to(self.gpu.device, dtype, copy=True).requires_grad_() for t in tensors]

    def autocast(self, dtype):
        return torch.autocast(self.gpu.device.type, dtype)


@pytest.fixture(params=GPU_SITES if ON_GPU else HOST_SITES)
def site(request, monkeypatch):
    name, arch = request.param
    if ON_GPU:
        own = gpu.find(torch.device("cuda", 0))
    else:
        own = request.getfixturevalue("pretend")(arch)
        if request.param in _passed_self_test:  # which takes seconds on the host
            choice.for_device(own.device)._loaded[name] = loaded = _passed_self_test[request.param]
            own = loaded.gpu
            monkeypatch.setattr(gpu, "find", lambda device: own)
            choice.for_device(own.device).gpu = own
            own.in_capture = False
    backend = _passed_self_test[request.param] = backends.resolve(name, own.device)
    products = []

    def spy(owner, attribute, shape):
        real = getattr(owner, attribute)

        def record(*arguments, **options):
            products.append(shape(*arguments))
            return real(*arguments, **options)

        monkeypatch.setattr(owner, attribute, record)

    if name == "cutlass":
        spy(backend._tuner, "best", lambda packed, x, bias, y: (y.shape[1], len(y)))
    else:
        spy(torch, "_cslt_sparse_mm", lambda sparse, dense: (len(sparse), dense.shape[1]))
    return Site(name, own, products)
