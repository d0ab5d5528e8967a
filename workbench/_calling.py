"""How a model is called on what a user gives as its inputs."""

from collections.abc import Callable, Mapping
from typing import Any


def called(model: Callable[..., Any], inputs: Any) -> Any:
    """inputs: its one argument, or a tuple, a list or a mapping of them."""
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)
