"""The rules of docs/architecture.md."""

import ast
import tomllib

from tests.processes import CHECKOUT, python

PACKAGE = CHECKOUT / "workbench"
# From the bottom up.
FOLDERS = [
    "_internals",
    *("native", "patterns", "backends", "nn", "surgery", "sparsity", "packing", "data", "models"),
    *("tracking", "training", "views", "studies", "parity_checks", "benchmarks"),
]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_folders_import_only_downward():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(FOLDERS)
    for height, folder in enumerate(FOLDERS):
        for path in (PACKAGE / folder).rglob("*.py"):
            ours = {name.split(".")[1] for name in imported(path) if name.startswith("workbench.")}
            upward = {name for name in ours if not name.startswith("_")} - {*FOLDERS[: height + 1]}
            assert not upward, f"{path} imports {upward}"


def test_every_folder_is_packaged():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    found = {".".join(p.relative_to(CHECKOUT).parts[:-1]) for p in PACKAGE.rglob("__init__.py")}
    assert found <= set(project["tool"]["setuptools"]["packages"])
    assert not [*CHECKOUT.glob("conf/**/*.py"), *CHECKOUT.glob("kernels/**/*.py")]


def test_the_library_needs_only_torch_and_numpy():
    script = """
import sys
sys.modules.update(dict.fromkeys(["hydra", "omegaconf", "wandb", "yaml", "safetensors", "tqdm"]))
sys.modules.update(dict.fromkeys(["PIL", "ipywidgets", "matplotlib", "pandas", "plotly"]))
import torch, workbench as wb, workbench.benchmarks.command
layer = torch.nn.Linear(8, 8)
wb.sparsify(layer, torch.optim.SGD(layer.parameters()), "sr_ste", backend="cpu")
print(wb.check_mask(layer.weight))
try:
    wb.explore(layer)
except ModuleNotFoundError as error:
    print(error)
"""
    legal, advice = python("-c", script).stdout.splitlines()
    assert legal == "True" and advice.endswith('pip install ".[notebooks]"')
