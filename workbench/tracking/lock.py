"""One writer to a run. The system lets go of the lock when its process ends, however it ends."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

from workbench._errors import InputError, warn


@contextlib.contextmanager
def locked(run: Path) -> Iterator[None]:
    try:
        file = (run / ".lock").open("a")
    except OSError as error:
        raise InputError(f"cannot write to the run {run}: {error.strerror}.") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"another process is writing to the run {run}. Stop it, or wait until it has ended."
            ) from None
        except OSError as error:
            warn(f"cannot lock {run} ({error.strerror}), so nothing keeps a second process out.")
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_UN)  # a forked child may still have the file open
