"""Keeps compiled libraries and measurements, safely when several processes want one at once."""

import contextlib
import hashlib
import json
import platform
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from workbench import _paths
from workbench._errors import BackendError
from workbench._files import write_atomically

Record = TypeVar("Record")


def key(settings: object, sources: Iterable[Path]) -> str:
    digest = hashlib.sha256(repr((settings, platform.machine(), platform.libc_ver())).encode())
    for path in sorted(sources):
        digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()[:24]


def cached(name: str, make: Callable[[Path], None], suffix: str = ".so") -> Path:
    """The library's path. Unless the cache holds it, `make` first writes it in a scratch folder."""
    library = _paths.cache() / "kernels" / f"{name}{suffix}"
    if _is_whole(library):
        return library
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):
            if not _is_whole(library):
                with tempfile.TemporaryDirectory(dir=library.parent) as folder:
                    draft = Path(folder) / library.name
                    make(draft)
                    library.with_suffix(".sha256").write_bytes(_checksum(draft))
                    draft.replace(library)
    except OSError as error:
        raise BackendError(
            f"the kernel cache {library.parent} cannot be written ({error}). "
            "Set WORKBENCH_CACHE to a folder that can."
        ) from None
    return library


def read_record(file: Path, version: int, parse: Callable[[Any], Record]) -> Record | None:
    """None for one that is missing, damaged or of another format: it is only measured again."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        if (stored := json.loads(file.read_bytes()))["format"] == version:
            return parse(stored)
    return None


def write_record(file: Path, version: int, **fields: Any) -> None:
    write_atomically(file, json.dumps({"format": version, **fields}).encode())


def run_compiler(command: list[str], advice: str) -> str:
    """All that the compiler printed."""
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BackendError(f"the compiler cannot be started ({error}). {advice}") from None
    if result.returncode:
        # The first error is the cause. A template's backtrace after it can fill pages.
        lines = [line[:300] for line in result.stderr.strip().splitlines()]
        first = next((i for i, line in enumerate(lines) if "error" in line), 0)
        said = "\n".join(lines[first : first + 8]) or f"exit status {result.returncode}"
        raise BackendError(f"the compiler {command[0]} failed: {said}\n{advice}")
    return result.stdout + result.stderr


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def _is_whole(library: Path) -> bool:
    """Loading a truncated library would kill the process, so each has its checksum beside it."""
    try:
        return library.with_suffix(".sha256").read_bytes() == _checksum(library)
    except OSError:
        return False
