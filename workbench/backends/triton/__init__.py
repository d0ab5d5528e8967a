"""Kernels in Triton, which comes with torch's GPU builds. A module that imports it is loaded only
once `why_none` has answered None."""

import importlib.util


def why_none() -> str | None:
    return None if importlib.util.find_spec("triton") else "Triton is not installed"
