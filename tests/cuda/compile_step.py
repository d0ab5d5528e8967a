"""Compiles the step kernels for each GPU, specialised as a real call would have them."""

import re
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from workbench.backends.triton import step, step_trials
from workbench.native import gpu
from workbench.patterns import NM

KERNELS = {
    "select_in_rows",
    "select_in_tiles",
    "soft_threshold",
    "restore",
    "apply_mask",
    "mask_counts",
}
BOTH_WAYS = NM(2, 4, transposable=True)
# For each GPU: the dtype, the weight, and the patterns. A size of 1 is compiled in as a constant.
CASES = [
    (80, torch.float16, torch.empty(5, 1).T, [NM(3, 6), BOTH_WAYS]),
    (90, torch.float32, torch.empty(64, 64), [NM(2, 4), BOTH_WAYS]),
    (100, torch.bfloat16, torch.empty(64, 64), [NM(2, 4), BOTH_WAYS]),
]


def compiled_for(capability, weight, patterns):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    made = set()

    class Compiling:
        def __init__(self, kernel):
            self.kernel = kernel

        def __getitem__(self, grid):
            return lambda *given, **options: made.add(
                self.kernel.warmup(*given, grid=grid, **options)
            )

    step.launch = lambda kernel, *arguments: launch(Compiling(kernel), *arguments)
    for pattern in patterns:
        list(step_trials.results(backend, weight, weight.clone(), pattern))
    return made


gpu.DEVICE_TYPE, launch, backend = "cpu", step.launch, step.StepBackend()
backend.fused = True
for capability, dtype, weight, patterns in CASES:
    kernels = compiled_for(capability, weight.to(dtype), patterns)
    assert {kernel.name for kernel in kernels} == KERNELS
    for kernel in kernels:
        ptx, case = kernel.asm["ptx"], (kernel.name, capability)
        assert kernel.asm["cubin"] and f".target sm_{capability}" in ptx, case
        assert not re.search(r"\bfma\.|\.ftz\.", ptx), case  # the CPU does neither
        if weight.shape == (64, 64) and kernel.name != "mask_counts":
            assert re.search(r"ld\.global\S*\.v[248]\.", ptx), case
            assert not kernel.metadata.shared and "shfl" not in ptx, case
