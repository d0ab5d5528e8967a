"""Compiles the CPU kernels once for each source, compiler, set of flags and processor."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

from workbench import _paths
from workbench._errors import BackendError

COMMON_FLAGS = ("-std=c++17", "-O3", "-ffp-contract=fast", "-fvisibility=hidden")
_INSTALL = (
    "Install g++ (`apt install g++`, or `conda install cxx-compiler`), or name a compiler in CXX."
)


def build(kernels: Path | None = None) -> Path:
    """The path of the shared library, which is compiled first unless the cache holds it."""
    kernels = kernels or _paths.shipped("kernels")
    command = [*_find_compiler(), *COMMON_FLAGS, *_target_flags()]
    library = _paths.cache() / "kernels" / f"cpu-{_key(command, kernels)}.so"
    if _is_whole(library):
        return library
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):
            if not _is_whole(library):
                _compile(command, kernels, library)
    except OSError as error:
        raise BackendError(
            f"the kernel cache {library.parent} cannot be written ({error}). "
            "Set WORKBENCH_CACHE to a folder that can."
        ) from None
    return library


def _find_compiler() -> list[str]:
    if named := shlex.split(os.environ.get("CXX", "")):
        if path := shutil.which(named[0]):
            return [path, *named[1:]]
        raise BackendError(f"the C++ compiler CXX={named[0]} was not found. {_INSTALL}")
    # g++ comes first because its OpenMP runtime is the one that torch has already loaded.
    for name in ("g++", "c++", "clang++"):
        if path := shutil.which(name):
            return [path]
    raise BackendError(f"no C++ compiler was found on PATH. {_INSTALL}")


def _target_flags() -> list[str]:
    arm = platform.machine().lower() in ("aarch64", "arm64")
    native = "-mcpu=native" if arm else "-march=native"
    return shlex.split(os.environ.get("WORKBENCH_CXXFLAGS") or native)


def _link_flags() -> list[str]:
    if sys.platform == "darwin":  # Apple ships no OpenMP runtime: bind to torch's when loading
        return ["-shared", "-fPIC", "-Xpreprocessor", "-fopenmp", "-undefined", "dynamic_lookup"]
    return ["-shared", "-fPIC", "-fopenmp"]


def _key(command: list[str], kernels: Path) -> str:
    # The predefined macros spell out the compiler's version and each feature of the processor that
    # `native` turned on, which matters where different machines share one home folder.
    macros = sorted(_run([*command, "-dM", "-E", "-x", "c++", os.devnull]).splitlines())
    digest = hashlib.sha256(repr((command, _link_flags(), platform.libc_ver(), macros)).encode())
    for path in sorted([*kernels.glob("common/*.h"), *kernels.glob("cpu/*.[ch]*")]):
        digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()[:24]


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def _is_whole(library: Path) -> bool:
    """Loading a truncated library would kill the process, so each has its checksum beside it."""
    try:
        return library.with_suffix(".sha256").read_bytes() == _checksum(library)
    except OSError:
        return False


def _compile(command: list[str], kernels: Path, library: Path) -> None:
    print("workbench: compiling the CPU kernels (once, about 10 s)", file=sys.stderr, flush=True)
    sources = [str(path) for path in sorted(kernels.glob("cpu/*.cpp"))]
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        draft = Path(folder) / library.name
        _run([*command, *_link_flags(), *sources, "-o", str(draft)])
        library.with_suffix(".sha256").write_bytes(_checksum(draft))
        draft.replace(library)


def _run(command: list[str]) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BackendError(f"the C++ compiler cannot be started ({error}). {_INSTALL}") from None
    if result.returncode:
        said = result.stderr.strip()[-1500:] or f"exit status {result.returncode}"
        raise BackendError(
            f"the C++ compiler {command[0]} failed: {said}\n"
            f"The kernels need C++17 and OpenMP. {_INSTALL}"
        )
    return result.stdout
