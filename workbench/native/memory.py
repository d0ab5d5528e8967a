"""How much memory a device has, and how much of it this process has taken."""

import contextlib
import functools
import os
import resource
import sys
from pathlib import Path

import numpy as np
import torch

from workbench._errors import InputError

_LEAST_CHECKED = 2**24  # bytes
_LARGEST_REUSED = 31 << 20  # bytes; glibc learns nothing from a block of over 32 MiB
# A container's limit and use, under cgroups 2 and 1.
_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", "inactive_file"),
    (
        "memory/memory.limit_in_bytes",
        "memory/memory.usage_in_bytes",
        "memory/memory.stat",
        "total_inactive_file",
    ),
)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return min([_available(), *filter(None, (_left_in_cgroup(*own) for own in _CGROUP_FILES))])


def total_bytes() -> int:
    """Of the host."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def require_room(what: str, size: int, device: torch.device) -> None:
    if size > _LEAST_CHECKED and device.type != "meta" and size > (free := free_bytes(device)):
        raise InputError(
            f"{what} would need {size:,} bytes ({size / 1e9:,.1f} GB), and {device} has "
            f"{free / 1e9:,.1f} GB free."
        )


def peak_bytes() -> int:
    """The most of the host's memory that this process has held."""
    if sys.platform == "linux":  # where getrusage would start from the parent's peak
        return 1024 * _field(Path("/proc/self/status"), "VmHWM:")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def restart_peak() -> None:
    """Only Linux can, and not in every sandbox. Elsewhere the peak stays that of the process."""
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


@functools.cache
def reuse_freed_memory() -> None:
    """Has glibc keep what one training step frees for the next, which spares it the page faults.

    glibc keeps free memory up to twice the largest block that it has seen freed, and a model of
    compressed layers may have no large tensor. This block is never touched, and any setting of the
    user's, such as MALLOC_TRIM_THRESHOLD_, still holds.
    """
    np.empty(_LARGEST_REUSED, np.uint8)


def _available() -> int:
    try:
        return 1024 * _field(Path("/proc/meminfo"), "MemAvailable:")
    except (OSError, ValueError):  # not Linux
        return total_bytes()


def _left_in_cgroup(limit: str, used: str, details: str, reclaimable: str) -> int | None:
    try:
        left = int((_CGROUP / limit).read_text()) - int((_CGROUP / used).read_text())
        return max(1, left + _field(_CGROUP / details, reclaimable))
    except (OSError, ValueError):  # no such cgroup, or its limit is "max"
        return None


def _field(path: Path, name: str) -> int:
    words = path.read_text().split()
    return int(words[words.index(name) + 1])
