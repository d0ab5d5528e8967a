import sys

import pytest

import workbench as wb
from tests.data.own_files import QUICK, write_text
from tests.project.test_manual import blocks

PAGE = "docs/your-own-model.md"


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_example_trains_from_a_folder_of_its_own(wrapped, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    model, *data = blocks(PAGE, "yaml")
    write_text("mine/waves.py", *blocks(PAGE, "python"))
    write_text("mine/model/net.yaml", model)
    write_text("mine/data/waves.yaml", data[wrapped])
    (command,) = blocks(PAGE, "sh")
    try:
        run = wb.train(*command.split()[3:], *QUICK)
        assert wb.check_mask(run.model().hidden.weight, "2:4t")
    finally:
        sys.modules.pop("waves", None)
    assert run.summary["metrics"]["test/accuracy"] > 0.95
