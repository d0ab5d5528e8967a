"""Checks a model's list of layer widths."""

from typing import Any

from workbench._errors import InputError, require_int, require_type


def require_widths(name: str, widths: Any, least: int = 0) -> None:
    require_type(name, widths, list | tuple, "a list of widths, such as [512, 512]")
    if len(widths) < least:
        raise InputError(f"{name} must hold at least {least} width, not {len(widths)}.")
    for width in widths:
        require_int(f"each width in {name}", width)
