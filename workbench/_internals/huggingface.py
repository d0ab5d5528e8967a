"""All that we use of transformers and accelerate beyond their public interfaces.

`make frameworks-check` fails if a new version has moved any of it.
"""

import contextlib
import copy
import inspect
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch import nn


def offloading_hook(module: nn.Module) -> Any:
    """The hook with which accelerate fetches the module's weights for each call, or None."""
    hook = getattr(module, "_hf_hook", None)
    hooks = getattr(hook, "hooks", [hook])
    return next((own for own in hooks if getattr(own, "offload", False)), None)


@contextlib.contextmanager
def one_expert_at_a_time(model: nn.Module) -> Iterator[None]:
    """Inside, a mixture of experts makes a plain product for each, and not one grouped product."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            config = vars(module).get("config")
            if hasattr(module, "is_transposed") and hasattr(config, "_experts_implementation"):
                own: Any = copy.copy(config)
                own._experts_implementation = "eager"
                stack.enter_context(mock.patch.object(module, "config", own))
        yield


def calling_handler() -> Any:
    """In an event of a `TrainerCallback`: the `CallbackHandler`, which no argument leads to."""
    from transformers.trainer_callback import CallbackHandler

    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(own := frame.f_locals.get("self"), CallbackHandler):
            return own
        frame = frame.f_back
    return None
