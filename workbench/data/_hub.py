"""Whatever is loaded by its name on a model hub, or from a folder."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from workbench._errors import InputError, refusing_without_extra, require_type


def located(key: str, name: str) -> str:
    """A hub's name as it is, and a folder's full path. What can only be a path must exist."""
    require_type(key, name, str | Path, "a name on the hub, or the path of a folder")
    path = Path(name).expanduser()
    if path.is_dir():
        return str(path.absolute())
    if path.exists() or str(name).startswith((".", "~", "/")) or len(path.parts) > 2:
        raise InputError(f"{key} {name} is not a folder.")
    return str(name)


@contextlib.contextmanager
def loading(what: str, place: str, extra: str) -> Iterator[None]:
    try:
        with refusing_without_extra(extra, f"the {what} {place}"):
            yield
    except InputError:
        raise
    except Exception as error:  # the hub's client and each file format have errors of their own
        cause = " ".join(str(error).splitlines()[:2]) or type(error).__name__
        raise InputError(f"cannot load the {what} {place}: {cause}") from error
