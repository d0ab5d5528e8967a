import nbformat
import pytest
from nbclient import NotebookClient

from tests.data.own_files import write_language_model, write_text
from tests.processes import CHECKOUT

pytestmark = pytest.mark.frameworks
SMALL = """
NAME, STEPS, PROMPT, NEW_TOKENS = "./lm", 3, "Line", 4
SIZES = ["data.context=16", "data.root=a.txt"]
"""


def test_the_language_models_notebook_runs_on_a_small_one(monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", "cache")
    write_language_model("lm"), write_text("a.txt")
    notebook = nbformat.read(CHECKOUT / "notebooks/06_language_model.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    (settings,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    settings.source += SMALL
    NotebookClient(notebook, timeout=600, store_widget_state=False).execute()
    printed = "".join(
        own.get("text", "") for cell in notebook.cells for own in cell.get("outputs", ())
    )
    assert "Every pruned weight is 2:4: True" in printed
