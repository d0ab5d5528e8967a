"""How much memory a device has free."""

import os
from pathlib import Path

import torch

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
