"""Kernels in Triton, which comes with torch's GPU builds. A module that imports it is loaded only
once `why_none` has answered None."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

from workbench._errors import BackendError
from workbench.native import cache


def why_none() -> str | None:
    return None if importlib.util.find_spec("triton") else "Triton is not installed"


def require() -> None:
    if reason := why_none():
        raise BackendError(f"{reason}.")


def build_id() -> str:
    """What a self-test of our Triton kernels is a test of."""
    import triton

    # Triton builds each kernel's launcher with the C compiler, against this Python's headers.
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    settings = triton.__version__, os.environ.get("TRITON_INTERPRET"), compiler, sys.version
    return cache.key(settings, Path(__file__).parent.glob("*.py"))
