"""One writer to a run. The system lets go of the lock when its process ends, however it ends."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from workbench._errors import InputError, warn


@contextlib.contextmanager
def locked(run: Path) -> Iterator[None]:
    lock = FileLock(run / ".lock", fallback_to_soft=False)  # a soft lock would outlive a kill
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"another process is writing to the run {run}. Stop it, or wait until it has ended."
        ) from None
    except OSError as error:
        if error.filename:  # it is the file that failed, and not the lock on it
            raise InputError(f"cannot write to the run {run}: {error.strerror}.") from None
        warn(f"cannot lock {run} ({error.strerror}), so nothing keeps a second process out.")
    try:
        yield
    finally:
        lock.release()
