"""How every command ends: a plain message and an exit status, with no traceback for bad input."""

import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from workbench._errors import InputError, WorkbenchError, WorkbenchWarning

_FAILED, _REFUSED, _INTERRUPTED = 1, 2, 130


def run_and_exit(command: Callable[[Sequence[str]], None]) -> NoReturn:
    usual = warnings.formatwarning

    def brief(message: Any, category: type[Warning], *rest: Any) -> str:
        ours = issubclass(category, WorkbenchWarning)
        return f"warning: {message}\n" if ours else usual(message, category, *rest)

    warnings.formatwarning = brief  # type: ignore[assignment]
    try:
        command(sys.argv[1:])
    except WorkbenchError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(_REFUSED if isinstance(error, InputError) else _FAILED)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(_INTERRUPTED)
    sys.exit(0)
