"""Only workbench/_internals/ reaches into another library's private modules and names."""

import ast
import sys

import pytest

from tests.processes import CHECKOUT

PACKAGE = CHECKOUT / "workbench"


def foreign_names(source):
    """Each dotted name that is imported from another library, or read from such an import."""
    tree, bound = ast.parse(source), {}
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            full = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            top = full.partition(".")[0]
            if top != "workbench" and top not in sys.stdlib_module_names:
                whole = alias.asname or isinstance(node, ast.ImportFrom)
                bound[alias.asname or alias.name.partition(".")[0]] = full if whole else top
                yield full
    for node in ast.walk(tree):
        path = []
        while isinstance(node, ast.Attribute):
            path, node = [node.attr, *path], node.value
        if path and isinstance(node, ast.Name) and node.id in bound:
            yield ".".join([bound[node.id], *path])


def private_names(source):
    return {
        name
        for name in foreign_names(source)
        if any(part.startswith("_") and not part.endswith("__") for part in name.split("."))
    }


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("from torch.utils._pytree import tree_map", {"torch.utils._pytree.tree_map"}),
        ("from torch.nn.modules.conv import _ConvNd as Base", {"torch.nn.modules.conv._ConvNd"}),
        ("def late():\n import hydra._internal", {"hydra._internal"}),
        ("import torch.cuda\ntorch._foreach_mul(x, 1)", {"torch._foreach_mul"}),
        ("from torch import nn\nnn.Module._apply", {"torch.nn.Module._apply"}),
        ("import os, torch\nfrom workbench import _paths\nos._exit(torch.__version__)", set()),
    ],
)
def test_the_search_finds(source, found):
    assert private_names(source) == found


def test_no_other_module_uses_a_private_part():
    paths = set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("_internals/*.py"))
    found = {str(path.relative_to(PACKAGE)): private_names(path.read_text()) for path in paths}
    assert not {path: names for path, names in found.items() if names}
