"""Code that was written for the latest release still finds its names, arguments and defaults."""

import importlib
import inspect
import re
import shutil
from pathlib import Path

import pytest

from tests.processes import CHECKOUT
from tests.project import surface
from tests.project.public import MODULES, functions_and_classes, parameters

# "uniform" gave a method another result than its paper's. docs/methods.md has the way back.
CORRECTED = ["workbench.sparsify(allocation): Parameter default was changed"]


@pytest.fixture(scope="module")
def present():
    return surface.surface(CHECKOUT)


def test_nothing_that_was_released_is_broken(present):
    assert surface.breakages(surface.read(), present) == CORRECTED


def test_the_source_is_read_as_python_runs_it(present):
    """Lazy names and dataclasses' constructors come to be only when the code runs."""
    for name, function in functions_and_classes().items():
        if taken := parameters(function):
            read = surface._function(present[name])["function"].parameters
            assert [(p.name, surface.KINDS[p.kind]) for p in read] == [
                (p.name, p.kind) for p in taken
            ], name
    for name in present:
        module, _, last = name.rpartition(".")
        if module in MODULES:
            value = getattr(importlib.import_module(module), last)
            assert not present[name] or inspect.isroutine(value) or inspect.isclass(value), name


def test_the_docs_list_the_modules_that_are_checked():
    page = (CHECKOUT / "docs/library.md").read_text().partition("## What is public")[2]
    assert set(re.findall(r"`(workbench[.\w]*)`", page)) == set(MODULES)


# (file, old text, new text), and what the check must say of each.
EDITS = {
    ("__init__.py", '    "launcher",\n', ""): "workbench.launcher: it was removed",
    ("views/view.py", "def figure(", "def drawing("): "workbench.explore().figure: it was removed",
    ("patterns/_masks.py", "check_mask(tensor", "check_mask(mask"): (
        "workbench.check_mask(tensor): Parameter was removed"
    ),
    ("patterns/_vnm.py", "    v: int\n    n: int\n", "    n: int\n    v: int\n"): (
        "workbench.patterns.VNM(v): Positional parameter was moved"
    ),
    ("models/_gpt.py", "depth: int = 2", "depth: int = 3"): (
        "workbench.models.GPT(depth): Parameter default was changed"
    ),
    ("sparsity/schedules.py", "end: float = 0.75", "end: float = 0.8"): (  # inherited
        "workbench.schedules.Cubic(end): Parameter default was changed"
    ),
    ("views/playground.py", '"4:8", ', ""): (  # in a constant
        "workbench.playground(patterns): Parameter default was changed"
    ),
    ("models/_cnn.py", "channels: int, classes: int,", "channels: int, classes: int, size: int,"): (
        "workbench.models.CNN(size): Parameter was added as required"
    ),
}


def test_the_check_finds_each_kind_of_break_and_lets_additions_pass(present):
    copy = shutil.copytree(
        CHECKOUT / "workbench", "edited/workbench", ignore=shutil.ignore_patterns("__pycache__")
    )
    addition = "models/_mlp.py", "dropout: float = 0", "dropout: float = 0, bias: bool = True"
    for file, old, new in (*EDITS, addition):
        text = Path(copy, file).read_text()
        assert old in text
        Path(copy, file).write_text(text.replace(old, new))
    edited = surface.surface(Path("edited").absolute())
    found = surface.breakages(surface.read(), edited)
    assert set(EDITS.values()) <= set(found)
    assert edited["workbench.models.MLP"] != present["workbench.models.MLP"]
    assert not [line for line in found if "MLP" in line]
