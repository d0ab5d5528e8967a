"""Checks a model's list of layer widths, and holds the limits on its size."""

from typing import Any

from workbench._errors import InputError, require_int, require_type

WIDEST, DEEPEST = 2**18, 2000


def require_widths(name: str, widths: Any, least: int = 0) -> None:
    require_type(name, widths, list | tuple, "a list of widths, such as [512, 512]")
    if len(widths) < least:
        raise InputError(f"{name} must hold at least {least} width, not {len(widths)}.")
    require_int(f"the length of {name}", len(widths), 0, DEEPEST)
    for width in widths:
        require_int(f"each width in {name}", width, most=WIDEST)
