"""Facts about a GPU and its driver that decide how large a test is, and when it must be redone."""

import ctypes
import functools
import platform

import torch


@functools.cache
def processors(device: torch.device) -> int:
    """How many multiprocessors share a kernel's blocks. The host runs them one by one."""
    if device.type == "cpu":
        return 1
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def driver() -> str:
    """NVIDIA's version. Where its library is missing, as with AMD, the driver goes with Linux."""
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return platform.release()
    version = ctypes.create_string_buffer(96)
    if library.nvmlInit_v2() == 0:
        library.nvmlSystemGetDriverVersion(version, len(version))
        library.nvmlShutdown()
    return version.value.decode() or platform.release()
