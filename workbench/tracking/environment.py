"""What a result was measured on."""

import functools
import importlib.metadata
import platform
import subprocess
from pathlib import Path
from typing import Any

import torch

from workbench._version import __version__


def describe_environment() -> dict[str, Any]:
    packages = ("torch", "numpy", "hydra-core", "wandb")
    versions = {name: _version(name) for name in packages}
    return {
        "versions": {"workbench": __version__, "python": platform.python_version(), **versions},
        "commit": _commit(),
        "platform": platform.platform(),
        "processor": _processor(),
        "threads": torch.get_num_threads(),
    }


@functools.cache
def _version(package: str) -> str | None:
    """The benchmark runs without Hydra and W&B."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


@functools.cache  # the code that runs is that which was imported
def _commit() -> str | None:
    """Of the workbench's own checkout, if it runs from one."""
    checkout = Path(__file__).resolve().parents[2]
    if not (checkout / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        result = subprocess.run(command, cwd=checkout, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return result.stdout.strip() or None


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
