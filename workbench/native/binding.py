"""Opens a compiled library, with each function typed as its header declares it."""

import ctypes
import re
from ctypes import c_char_p, c_double, c_float, c_int, c_int64, c_void_p
from pathlib import Path

from workbench import _paths
from workbench._errors import BackendError

_NUMBERS = {"int": c_int, "int64_t": c_int64, "float": c_float, "double": c_double}
_RESULTS = {**_NUMBERS, "void": None, "const char*": c_char_p}
_DECLARATION = re.compile(r"^(\w[\w *]*) (wb_\w+)\((?:void|([^)]*))\);", re.MULTILINE)


def bind(path: Path, folder: str, advice: str = "") -> ctypes.CDLL:
    """The header is `folder`/api.h among the kernels."""
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise BackendError(f"the compiled kernels cannot be loaded ({error}).{advice}") from None
    header = (_paths.shipped("kernels") / folder / "api.h").read_text(encoding="utf-8")
    for result, name, listed in _DECLARATION.findall(header):
        function, parameters = getattr(library, name), filter(None, listed.split(","))
        function.restype = _RESULTS[result]
        function.argtypes = [c_void_p if "*" in p else _NUMBERS[p.split()[0]] for p in parameters]
    return library
