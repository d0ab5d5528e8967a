"""All that we use of Hydra beyond `compose`, `hydra.utils`, `hydra.errors` and `hydra.types`.

tests/training/test_internals.py names any of it that a new Hydra has moved.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra import initialize_config_dir
from hydra._internal.callbacks import Callbacks
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import (
    IntervalSweep,
    Override,
    Quote,
    QuotedString,
    RangeSweep,
)
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, open_dict

__all__ = ["FileConfigSource", "IntervalSweep", "ObjectType", "Override", "RangeSweep"]


def parse_overrides(words: Sequence[str], with_groups: bool = False) -> list[Override]:
    """`with_groups` lets `glob(*)` list a group's files, and is for use under `searching`."""
    loader = GlobalHydra.instance().config_loader() if with_groups else None
    return OverridesParser.create(loader).parse_overrides(list(words))


def combinations(overrides: list[Override]) -> list[list[str]]:
    return BasicSweeper.split_arguments(overrides, None)[0]


def in_quotes(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def as_written(node: DictConfig, key: str) -> Any:
    """With any `${...}` unresolved."""
    child: Any = node._get_node(key)
    return child._value()


def header_of(text: str) -> dict[str, str | None]:
    """What a config file's `# @package` line says."""
    return FileConfigSource._get_header_dict(text)


@contextlib.contextmanager
def reading_files_with(source: type[FileConfigSource]) -> Iterator[None]:
    Plugins.instance()  # registers Hydra's reader, and would object to another
    readers = SourcesRegistry.instance().types
    before, readers["file"] = readers["file"], source
    try:
        yield
    finally:
        readers["file"] = before


@contextlib.contextmanager
def searching(folders: Sequence[Path]) -> Iterator[None]:
    """Has `compose` look in these. A user's own Hydra application is left as it was."""
    theirs = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with initialize_config_dir(str(folders[0]), "workbench", version_base="1.3"):
            loader: Any = GlobalHydra.instance().config_loader()
            path = loader.get_search_path()
            for folder in folders[1:]:
                path.prepend("command-line", f"file://{folder}", SearchPathQuery(provider="schema"))
            loader.repository.initialize_sources(path)
            yield
    finally:
        GlobalHydra.instance().hydra = theirs


def launch(config: DictConfig, work: Callable[[str], Any], jobs: Sequence[str]) -> Sequence[Any]:
    """Calls `work` on each job's text, under the config's launcher, and gives its `JobReturn`s."""
    loader: Any = _TextLoader()
    launcher = Plugins.instance().instantiate_launcher(
        HydraContext(loader, Callbacks(config)), lambda own: work(own.job.decode()), config
    )
    return launcher.launch([[job] for job in jobs], initial_job_idx=0)


class _TextLoader:
    """Hydra's own loader would compose a job from the files as they are when it starts."""

    def load_sweep_config(self, config: DictConfig, overrides: list[str]) -> DictConfig:
        config = copy.deepcopy(config)
        with open_dict(config):
            config.job = overrides[0].encode()  # in bytes, nothing is taken for a `${...}`
        return config


def optuna_sweeper(config: DictConfig, launcher: Any) -> Any:
    """Hydra gives a sweeper the launcher of the config, and has no way to give it another."""
    no_loader: Any = None
    plug_in: Any = Plugins.instance().instantiate_sweeper(
        hydra_context=HydraContext(no_loader, Callbacks(config)),
        task_function=lambda config: None,
        config=config,
    )
    plug_in.sweeper.launcher = launcher
    return plug_in
