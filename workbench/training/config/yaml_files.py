"""Finds and reads config files as people save them: in UTF-16, as `.yml`, in any letter case.

Hydra's own reader takes only UTF-8, and only `.yaml` under its exact name.
"""

import contextlib
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import yaml
from hydra.plugins.config_source import ConfigResult
from omegaconf import Container, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from workbench._errors import InputError, warn
from workbench._internals.hydra import FileConfigSource, ObjectType, header_of, reading_files_with
from workbench._yaml import LOADER, require_bounded
from workbench.training.config.yaml_values import keep_as_typed

_SUFFIXES = (".yaml", ".yml")


def group_folder(folder: Path, group: str) -> Path | None:
    """The group `exp` may lie in a folder called `Exp`."""
    for part in Path(group).parts:
        inside = [folder / part, *(p for p in _listing(folder) if p.name.lower() == part)]
        if not (found := [path for path in inside if path.is_dir()]):
            return None
        folder = found[0]
    return folder


def choices(folders: Sequence[Path], group: str) -> list[Path]:
    """The files of a config group, in the order of `folders`."""
    places = filter(None, (group_folder(folder, group) for folder in folders))
    paths = (path for place in places for path in _listing(place))
    return [path for path in paths if path.suffix.lower() in _SUFFIXES and path.is_file()]


def _listing(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if folder.is_dir() else []


def _named(folders: Sequence[Path], config_path: str) -> list[Path]:
    """The files that a name may mean. Letter case counts only where it tells them apart."""
    group, _, name = config_path.rpartition("/")
    stem = Path(name).stem if name.lower().endswith(_SUFFIXES) else name
    alike = [path for path in choices(folders, group) if path.stem.lower() == stem.lower()]
    return [p for p in alike if p.name == name] or [p for p in alike if p.stem == stem] or alike


def _text(path: Path) -> str:
    content = path.read_bytes()
    try:
        return content.decode(yaml.reader.Reader(content).encoding).removeprefix("\ufeff")
    except (yaml.reader.ReaderError, UnicodeDecodeError) as error:
        raise InputError(
            f"{path} is not text in UTF-8, or in UTF-16 with a byte order mark ({error.reason}). "
            "Save it as UTF-8."
        ) from None


def _parsed(text: str, path: Path, root: str | None = None) -> Container:
    """root: where in the config the file goes, as `data.`. None if it is no part of one."""
    if not text.strip():
        warn(f"{path} is empty, so it sets nothing.")
    stream = io.StringIO(text, newline=None)
    stream.name = str(path)  # for YAML's messages
    try:
        require_bounded(stream, path)
        stream.seek(0)
        config = OmegaConf.load(stream)
        if root is not None:
            keep_as_typed(config, yaml.compose(text, LOADER), root=root)
        return config
    except yaml.YAMLError:
        for number, line in enumerate(text.splitlines(), 1):
            if "\N{NO-BREAK SPACE}" in line.partition("#")[0]:
                raise InputError(
                    f"{path} has a no-break space in line {number}. Type a plain space there."
                ) from None
        raise


def read_file(path: Path) -> Any:
    """As plain values, with any `${...}` left as it is."""
    try:
        return OmegaConf.to_container(_parsed(_text(path), path))
    except (OSError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"{path} cannot be read: {' '.join(str(error).split())}") from None


class _Source(FileConfigSource):
    """One folder of Hydra's search path."""

    folders: ClassVar[Sequence[Path]] = ()

    def is_group(self, config_path: str) -> bool:
        folder = Path(self.path)
        return folder.is_dir() and group_folder(folder, config_path) is not None

    def is_config(self, config_path: str) -> bool:
        return bool(self._find(config_path)[0])

    def load_config(self, config_path: str) -> ConfigResult:
        (path, *rivals), elsewhere = self._find(config_path)
        if rivals:
            raise InputError(f"{config_path} may mean {path} or {rivals[0]}. Rename one of them.")
        for hidden in elsewhere:
            warn(f"{hidden} is not read, because {path} has the same name. Rename it.")
        text = _text(path)
        header = header_of(text)
        group = config_path.rpartition("/")[0].lower()
        root = "" if group in ("", "exp") or header["package"] == "_global_" else f"{group}."
        return ConfigResult(self.provider, self.full_path(), _parsed(text, path, root), header)

    def _find(self, config_path: str) -> tuple[Sequence[Path], Sequence[Path]]:
        """The files of that name in this folder, and those in the other folders."""
        folders = dict.fromkeys(folder.resolve() for folder in (Path(self.path), *self.folders))
        best, here = _named([*folders], config_path), _named([*folders][:1], config_path)
        return [p for p in best if p in here], [p for p in best if p not in here]

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        if results_filter is ObjectType.CONFIG:
            return sorted({path.stem for path in choices([Path(self.path)], config_path)})
        folder = group_folder(Path(self.path), config_path)
        return super().list(str(folder), results_filter)


@contextlib.contextmanager
def read_as_saved(folders: Sequence[Path]) -> Iterator[None]:
    """Has Hydra read its folders by this module's rules, and puts its own reader back after."""
    before, _Source.folders = _Source.folders, folders
    try:
        with reading_files_with(_Source):
            yield
    finally:
        _Source.folders = before
