import ctypes
import platform
import shutil
import sys
from pathlib import Path

import pytest

import workbench as wb
from tests.processes import finish, start
from workbench.native.build import build


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    """A source tree that compiles in a moment, and an empty cache."""
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "a cache"))
    for name in ("CXX", "WORKBENCH_CXXFLAGS"):
        monkeypatch.delenv(name, raising=False)
    for folder in ("cpu", "common"):
        (tmp_path / folder).mkdir()
    (tmp_path / "common/answer.h").write_text("constexpr int kAnswer = 1;")
    (tmp_path / "cpu/library.cpp").write_text(
        '#include "../common/answer.h"\n'
        'extern "C" __attribute__((visibility("default"))) int answer() { return kAnswer; }'
    )
    return tmp_path


def wrap_compiler(monkeypatch, line):
    script = Path("compiler").absolute()
    script.write_text(f'#!/bin/sh\n{line}\nexec {shutil.which("c++")} "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))


def answer(library):
    return ctypes.CDLL(str(library)).answer()


def test_it_compiles_once_and_again_when_a_header_changes(kernels, capsys):
    first = build(kernels)
    assert build(kernels) == first
    assert capsys.readouterr().err.count("compiling") == 1
    (kernels / "common/answer.h").write_text("constexpr int kAnswer = 2;")
    assert (answer(first), answer(build(kernels))) == (1, 2)


def test_the_compiler_and_the_flags_are_in_the_key(kernels, monkeypatch):
    libraries = {build(kernels)}
    wrap_compiler(monkeypatch, ":")
    libraries.add(build(kernels))
    monkeypatch.setenv("WORKBENCH_CXXFLAGS", "-O1")
    libraries.add(build(kernels))
    assert len(libraries) == 3


def test_two_processors_that_share_a_cache_get_a_library_each(kernels, monkeypatch):
    # The same compiler and flags, with `native` meaning something else.
    x86 = platform.machine() == "x86_64"
    wrap_compiler(monkeypatch, 'set -- "$@" $PROCESSOR')
    libraries = set()
    for flag in ("-march=haswell", "-march=skylake-avx512") if x86 else ("", "-mcpu=cortex-a53"):
        monkeypatch.setenv("PROCESSOR", flag)
        libraries.add(build(kernels))
    assert len(libraries) == 2


def test_processes_that_start_together_compile_once(kernels, monkeypatch):
    wrap_compiler(monkeypatch, 'case "$*" in *-shared*) echo >> compiled; sleep 1;; esac')
    script = f"""
import ctypes, os, pathlib, time
from workbench.native.build import build
pathlib.Path(f"ready-{{os.getpid()}}").touch()
while len(list(pathlib.Path().glob("ready-*"))) < 3:
    time.sleep(0.01)
print(ctypes.CDLL(str(build(pathlib.Path({str(kernels)!r})))).answer())
"""
    processes = [start(sys.executable, "-c", script) for _ in range(3)]
    assert [finish(process).stdout for process in processes] == ["1\n"] * 3
    assert Path("compiled").read_text() == "\n"


def test_a_truncated_library_is_built_again(kernels):
    library = build(kernels)
    library.write_bytes(library.read_bytes()[:1000])
    assert answer(build(kernels)) == 1


def test_a_failed_build_quotes_the_compiler_and_leaves_no_library(kernels):
    (kernels / "common/answer.h").write_text("#error out of cheese")
    with pytest.raises(wb.BackendError, match="out of cheese"):
        build(kernels)
    assert not list(kernels.rglob("*.so"))


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("CXX", "no-such-c++", "CXX=no-such-c.. was not found"),
        ("WORKBENCH_CACHE", "cpu/library.cpp", "cannot be written.*WORKBENCH_CACHE"),
    ],
)
def test_a_bad_setting_is_named(kernels, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(wb.BackendError, match=message):
        build(kernels)
