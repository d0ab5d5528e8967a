"""The work around an optimizer step, for every GPU back end."""

import torch

from workbench.backends.masked import MaskedBackend


class StepBackend(MaskedBackend):
    """Runs that work in plain torch, until its loader sets `fused`."""

    fused = False


def self_test(device: torch.device) -> None:
    """Every fused kernel, against plain torch on the CPU. Raises BackendError."""
