"""What a self-test of our Triton kernels is a test of."""

import os
import shutil
import sys
from pathlib import Path

from workbench.native import cache


def build_id() -> str:
    import triton

    # Triton builds each kernel's launcher with the C compiler, against this Python's headers.
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    settings = triton.__version__, os.environ.get("TRITON_INTERPRET"), compiler, sys.version
    return cache.key(settings, Path(__file__).parent.glob("*.py"))
