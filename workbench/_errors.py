"""The errors that users see, and the checks that word them."""

import contextlib
import difflib
import inspect
import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from workbench._log import notices


class WorkbenchError(Exception):
    """The base of our errors. The message is complete, so commands print it with no traceback.

    Example:
        >>> try:
        ...     wb.make_mask(torch.rand(4), "4:2")
        ... except wb.WorkbenchError as error:
        ...     print(error)
        pattern '4:2' keeps 4 of every 2; N:M needs N <= M. Did you mean '2:4'?
    """


class InputError(WorkbenchError, ValueError):
    """An argument, a config or a data file was refused. It is also a `ValueError`.

    Example:
        >>> wb.make_mask(torch.rand(4), "unstructured", sparsity=90)
        Traceback (most recent call last):
        workbench._errors.InputError: sparsity must be a number from 0 to 1, not 90.
    """


class BackendError(WorkbenchError, RuntimeError):
    """A back end that was asked for by name cannot run on this machine.

    Example:
        >>> try:
        ...     sparsifier = wb.sparsify(nn.Linear(8, 8), backend="cutlass")
        ... except wb.BackendError:
        ...     sparsifier = wb.sparsify(nn.Linear(8, 8), backend="masked")
    """


class TrainingError(WorkbenchError, RuntimeError):
    """Training cannot go on, for instance because the loss is no longer finite.

    Example:
        >>> wb.train("+exp=smoke", "model.width=16", "optimizer.lr=1e30")
        Traceback (most recent call last):
        workbench._errors.TrainingError: ...
    """


class WorkbenchWarning(UserWarning):
    """The library did something other than what was most likely wanted, and says what.

    Example:
        >>> import warnings
        >>> warnings.simplefilter("error", wb.WorkbenchWarning)  # stop at any of them
    """


def warn(message: str) -> None:
    warnings.warn(message, WorkbenchWarning, stacklevel=3)


def say(progress: str) -> None:
    notices.info(f"workbench: {progress}")


@contextlib.contextmanager
def about(key: str) -> Iterator[None]:
    """Says which part of the config an error is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}" if key else str(error)) from None


@contextlib.contextmanager
def needing_extra(extra: str, what: str) -> Iterator[None]:
    """Turns a failed import into the command that mends it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'{what} needs {error.name}. In the checkout, run: pip install ".[{extra}]"',
            name=error.name,
        ) from None


@contextlib.contextmanager
def refusing_without_extra(extra: str, what: str) -> Iterator[None]:
    """The same as an InputError, which a command prints with no traceback."""
    try:
        with needing_extra(extra, what):
            yield
    except ModuleNotFoundError as error:
        raise InputError(str(error)) from None


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a class for a GPU's lack of it, and only words for the host's."""
    words = ("can't allocate memory", "out of memory", "size calculation overflowed", "bad_alloc")
    return isinstance(error, MemoryError) or any(own in str(error) for own in words)


def name_of(function: Any) -> str:
    """What to call a user's function, partial function or object."""
    function = getattr(function, "func", function)
    return getattr(function, "__name__", type(function).__name__)


def unknown(kind: str, given: object, choices: Iterable[str]) -> InputError:
    """The error for a name that is not among `choices`, with the nearest one that is."""
    names = list(choices)
    message = f"unknown {kind} {given!r}."
    if nearest := difflib.get_close_matches(str(given).lower(), names, n=1, cutoff=0.4):
        message += f" Did you mean {nearest[0]!r}?"
    shown = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
    return InputError(f"{message} Choices: {shown or 'none'}.")


def require_choice(kind: str, given: object, choices: Iterable[str]) -> None:
    """Refuses a name that is not among the choices, and suggests the nearest.

    Args:
        kind: What to call it in the error.
        given: The name.
        choices: Those that exist.

    Example:
        >>> wb.methods.require_choice("shape", "linear", ["linear", "cubic"])
    """
    names = list(choices)
    if given not in names:
        raise unknown(kind, given, names)


def require_int(name: str, value: Any, least: int = 1, most: float = math.inf) -> None:
    """Refuses an option that is not a whole number within bounds.

    Args:
        name: What to call it in the error.
        value: Its value.
        least: The lowest allowed.
        most: The highest allowed.

    Example:
        >>> wb.methods.require_int("rounds", 100)
    """
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (whole and least <= value <= most):
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name} must be a whole number {bounds}, not {value!r}.")


def require_number(name: str, value: Any, least: float = 0, most: float = math.inf) -> None:
    """Refuses an option that is not a finite number within bounds.

    Args:
        name: What to call it in the error.
        value: Its value.
        least: The lowest allowed.
        most: The highest allowed.

    Example:
        >>> wb.methods.require_number("rate", 0.2, most=1)
    """
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and math.isfinite(value) and least <= value <= most):
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name} must be a number {bounds}, not {value!r}.")


def require_type(name: str, value: object, kind: Any, description: str) -> None:
    """Refuses an option of the wrong type.

    Args:
        name: What to call it in the error.
        value: Its value.
        kind: A class, or a union of them.
        description: What to call that.

    Example:
        >>> wb.methods.require_type("mvue", True, bool, "true or false")
    """
    if not isinstance(value, kind):
        raise InputError(f"{name} must be {description}, not {value!r}.")


def require_options(target: Callable[..., Any], options: Iterable[str], prefix: str = "") -> None:
    """Refuses a keyword that `target` does not take."""
    parameters = inspect.signature(target).parameters
    if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        for key in options:
            require_choice("key", f"{prefix}{key}", [prefix + name for name in parameters])
