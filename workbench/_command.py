"""How every command ends: a plain message and an exit status, with no traceback for bad input."""

import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from workbench._errors import InputError, WorkbenchError, WorkbenchWarning

_FAILED, _REFUSED, _SIGNALLED = 1, 2, 128


class _Terminated(KeyboardInterrupt):
    """A job scheduler's SIGTERM closes a run just as Ctrl-C does."""


def terminate(number: int, frame: object) -> NoReturn:
    raise _Terminated


def run_and_exit(command: Callable[[Sequence[str]], None]) -> NoReturn:
    usual = warnings.formatwarning

    def brief(message: Any, category: type[Warning], *rest: Any) -> str:
        ours = issubclass(category, WorkbenchWarning)
        return f"warning: {message}\n" if ours else usual(message, category, *rest)

    warnings.formatwarning = brief  # type: ignore[assignment]
    signal.signal(signal.SIGTERM, terminate)
    try:
        command(sys.argv[1:])
    except WorkbenchError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(_REFUSED if isinstance(error, InputError) else _FAILED)
    except KeyboardInterrupt as stop:
        if os.environ.get("RANK", "0") == "0":
            print("interrupted", file=sys.stderr)
        sys.exit(_SIGNALLED + (signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT))
    sys.exit(0)
