import ctypes
import re
from ctypes import c_char_p, c_float, c_int, c_int64, c_void_p
from unittest import mock

import pytest

from workbench import BackendError, _paths
from workbench.native.binding import bind


@pytest.mark.parametrize("folder", ["cpu", "cuda"])
def test_no_function_of_a_header_is_left_untyped(folder, monkeypatch):
    """ctypes would cut an untyped function's addresses to 32 bits."""
    monkeypatch.setattr(ctypes, "CDLL", lambda path: mock.Mock())
    library, header = bind("any", folder), _paths.shipped("kernels") / folder / "api.h"
    names = re.findall(r"(wb_\w+)\(", re.sub("//.*", "", header.read_text()))
    assert len(names) > 5 and all(isinstance(getattr(library, n).argtypes, list) for n in names)


def test_the_types_are_those_of_the_header(monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda path: mock.Mock())
    library = bind("any", "cpu")
    soft, name = library.wb_soft_threshold, library.wb_instruction_set
    assert soft.argtypes == [c_void_p, c_void_p, c_float, c_void_p, c_int64, c_int]
    assert (soft.restype, name.restype, name.argtypes) == (None, c_char_p, [])


def test_a_file_that_is_no_library(tmp_path):
    (tmp_path / "text.so").write_text("text")
    with pytest.raises(BackendError, match=r"cannot be loaded \(.*text.so.*\). Try again."):
        bind(tmp_path / "text.so", "cpu", " Try again.")
