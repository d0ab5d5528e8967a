"""A new Hydra, submitit or W&B client that moves a part which we use fails here, by name."""

import ast
import pkgutil

import pytest

from tests.processes import CHECKOUT

LIBRARIES = ("hydra", "submitit", "wandb")
# What is used as an attribute. What is imported is read from the source.
MEMBERS = [
    "hydra._internal.config_repository:ConfigRepository.initialize_sources",
    "hydra._internal.config_loader_impl:ConfigLoaderImpl.get_search_path",
    "hydra._internal.core_plugins.basic_sweeper:BasicSweeper.split_arguments",
    "hydra._internal.core_plugins.file_config_source:FileConfigSource._get_header_dict",
    "hydra.core.config_loader:ConfigLoader.load_sweep_config",
    "hydra.core.plugins:Plugins.instantiate_launcher",
    "hydra.core.plugins:Plugins.instantiate_sweeper",
    "omegaconf:AnyNode._value",
    "omegaconf:DictConfig._get_node",
    "submitit.core.job_environment:SignalHandler.has_timed_out",
    "submitit:Job.results",
]
PRIVATE = ("hydra._internal", "hydra.core", "submitit.core", "wandb.sdk")


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}:{alias.name}" for alias in node.names)


IMPORTED = [
    name
    for library in LIBRARIES
    for name in imported(CHECKOUT / f"workbench/_internals/{library}.py")
    if name.startswith(library)
]


@pytest.mark.parametrize("name", IMPORTED + MEMBERS)
def test_the_library_still_has(name):
    assert pkgutil.resolve_name(name) is not None


def test_no_other_module_imports_a_private_part():
    paths = (path for path in CHECKOUT.glob("workbench/**/*.py") if "_internals" not in path.parts)
    assert [(p.name, name) for p in paths for name in imported(p) if name.startswith(PRIVATE)] == []
