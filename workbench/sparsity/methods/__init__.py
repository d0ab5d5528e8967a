"""The built-in methods. Each file imports only public names, so a copy of it works anywhere."""

from collections.abc import Callable
from typing import Any

from workbench._errors import require_choice, require_type
from workbench.sparsity.interface.method import FromFunction, Method

BY_NAME: dict[str, type[Method]] = {}  # workbench/methods.py fills it
Spelling = str | Method | Callable[..., Any]


def make_method(method: Spelling) -> Method:
    if isinstance(method, str):
        require_choice("method", method, BY_NAME)
        return BY_NAME[method]()
    if callable(method) and not isinstance(method, type | Method):
        return FromFunction(method)
    require_type("method", method, Method, "a name, or an object such as wb.methods.SRSTE()")
    assert isinstance(method, Method)
    return method
