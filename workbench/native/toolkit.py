"""Finds what the CUDA kernels are built with: nvcc, and the headers of one CUTLASS release."""

import os
import re
import shutil
import sys
from pathlib import Path

from workbench._errors import BackendError

# The metadata's layout belongs to the release, so no other is accepted.
CUTLASS_VERSION = "4.2.0"
INSTALL = 'Install the cuda extra (`pip install ".[cuda]"` in the checkout).'


def find_tool(name: str, from_pip: bool = True) -> Path | None:
    """A program of the CUDA toolkit: pip's copy, which matches torch, and else the system's."""
    folders = _installed("nvidia/cu13/bin") if from_pip else []
    if home := os.environ.get("CUDA_HOME"):
        folders.append(Path(home, "bin"))
    folders += map(Path, [*os.get_exec_path(), "/usr/local/cuda/bin"])
    found = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    return Path(found) if found else None


def find_nvcc() -> Path:
    if named := os.environ.get("CUDACXX"):
        if found := shutil.which(named):
            return Path(found)
        raise BackendError(f"the CUDA compiler CUDACXX={named} was not found.")
    if nvcc := find_tool("nvcc"):
        return nvcc
    raise BackendError(f"nvcc was not found. {INSTALL} Or name one in CUDACXX.")


def find_cutlass() -> Path:
    """The folder that holds CUTLASS's include/. The package is never imported."""
    named = os.environ.get("CUTLASS_PATH")
    roots = [Path(named).expanduser()] if named else _installed("cutlass_library/source")
    if not roots:
        raise BackendError(f"the CUTLASS headers were not found. {INSTALL} Or set CUTLASS_PATH.")
    try:
        header = (roots[0] / "include/cutlass/version.h").read_text()
    except OSError:
        raise BackendError(f"{roots[0]} has no include/cutlass/version.h. {INSTALL}") from None
    version = ".".join(re.findall(r"#define CUTLASS_(?:MAJOR|MINOR|PATCH) +(\d+)", header))
    if version != CUTLASS_VERSION:
        raise BackendError(
            f"{roots[0]} holds CUTLASS {version}, and the kernels need {CUTLASS_VERSION}. {INSTALL}"
        )
    return roots[0].absolute()


def _installed(folder: str) -> list[Path]:
    return [path for entry in sys.path if (path := Path(entry, folder)).is_dir()]
