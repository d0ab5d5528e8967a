"""Every public function and class explains itself, in its docstring and in docs/reference.md."""

import doctest
import inspect

import pytest
import torch

import workbench as wb
from tests.project import reference
from tests.project.public import functions_and_classes, members, parameters
from workbench.sparsity.selection import registry

PUBLIC = functions_and_classes()


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_names_each_argument_and_has_an_example(name):
    sections = reference.sections(PUBLIC[name])
    assert sections and sections[0][0] == "", "it must open with a sentence"
    listed = {
        heading: {key.lstrip("*") for keys in reference.entries(text) for key in keys}
        for heading, text in sections
    }
    taken = {p.name for p in parameters(PUBLIC[name])}
    assert listed.get("Args", set()) | (listed.get("Attributes", set()) & taken) == taken
    assert dict(sections).get("Example", "").count(">>> ")


class Checker(doctest.OutputChecker):
    def check_output(self, want, got, optionflags):
        """An example need not show the table that a run ends with, whose timings vary."""
        closing_table = not want and got.split()[:4] == ["layer", "pattern", "back", "end"]
        return closing_table or super().check_output(want, got, optionflags)


@pytest.mark.manual
@pytest.mark.parametrize("name", PUBLIC)
def test_the_examples_run(name, monkeypatch):
    monkeypatch.setattr(registry, "_added", [])
    value, report = PUBLIC[name], []
    own = members(value).values() if inspect.isclass(value) else ()
    text = "\n\n".join(inspect.cleandoc(each.__doc__ or "") for each in (value, *own))
    names = {"torch": torch, "nn": torch.nn, "wb": wb, "__name__": "__main__"}
    test = doctest.DocTestParser().get_doctest(text, names, name, None, None)
    runner = doctest.DocTestRunner(
        Checker(), False, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    assert test.examples and not runner.run(test, out=report.append).failed, "".join(report)


def test_the_reference_page_is_up_to_date():
    assert reference.PAGE.read_text() == reference.page(), "run `make reference`"
