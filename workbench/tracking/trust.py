"""A stored config is data, since people share runs. This decides what one may build."""

import contextlib
import contextvars
import functools
import importlib.machinery
import importlib.metadata
import inspect
import json
import os
import site
import sys
import sysconfig
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from hydra.utils import get_object

from workbench._errors import InputError

_OURS = ("models", "data", "tasks", "methods", "schedules", "patterns", "lr_schedules", "callbacks")
_KINDS = (torch.nn.Module, torch.optim.Optimizer, torch.utils.data.Dataset)
_granted = contextvars.ContextVar("granted", default=False)


class Untrusted(InputError):
    """A stored config names code that needs the user's word."""


@contextlib.contextmanager
def granted(trust: bool) -> Iterator[None]:
    """For every run that is read meanwhile."""
    token = _granted.set(trust or _granted.get())
    try:
        yield
    finally:
        _granted.reset(token)


def require_harmless(node: Any, run: Path, key: str = "", typed: Collection[str] = ()) -> None:
    """node: the run's config, or its part at `key`. typed: targets that the user has named now."""
    if _granted.get():
        return
    for place, own in nodes(node, key):
        target = str(own["_target_"])
        unguarded = own.get("trust_remote_code") or own.get("weights_only") is False
        if target not in typed and (unguarded or not _allowed(target, run)):
            raise Untrusted(
                f"the config of {run} would run {target} as its {place}. That is none of the "
                "workbench's parts, a module, an optimizer, a data set, a model zoo's factory or "
                "code of your own project. If you trust the run, say so: trust=true in a config, "
                "--trust for the export, or run.model(trust=True)."
            )


def nodes(node: Any, key: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each that has a `_target_`, with its key."""
    if isinstance(node, Mapping) and "_target_" in node:
        yield key, node
    if isinstance(node, Mapping | list):
        for name, own in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from nodes(own, f"{key}.{name}".lstrip("."))


def own_folders(stored: Any, run: Path) -> list[Path]:
    """Those of a summary's `code_folders` that cannot have come with the run, as far as a path can
    show it: they are the user's own, and neither relative nor reached through a link."""
    folders = [Path(own) for own in stored if isinstance(own, str)] if stored else []
    if _granted.get():
        return folders
    exact = (own for own in folders if own.is_dir() and own == own.resolve())
    mine = (own for own in exact if own.stat().st_uid == os.getuid())
    return [own for own in mine if not own.is_relative_to(run.resolve())]


def is_installed(file: str | Path) -> bool:
    places = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return any(Path(file).resolve().is_relative_to(Path(own).resolve()) for own in places)


def _allowed(target: str, run: Path) -> bool:
    """Importing runs code too, so what can be refused by its name is."""
    package, *rest = target.split(".")
    if package == "workbench":
        return _is_our_part(rest)
    if any(part.startswith("__") for part in rest) or _lies_in(target, run):
        return False
    if package in sys.stdlib_module_names and package != "__main__" and not _is_own(package):
        return False
    try:
        thing = get_object(target)
    except ImportError:  # nothing can be built from it, and `build` says why
        return True
    return _is_harmless(thing)


def _is_our_part(names: list[str]) -> bool:
    """By its public name, or by the one that a run records for an object given in Python."""
    modules = (importlib.import_module(f"workbench.{name}") for name in _OURS)
    target = ".".join(["workbench", *names])
    return any(
        target in (f"{module.__name__}.{name}", f"{getattr(own, '__module__', '')}.{name}")
        for module in modules
        for name, own in ((name, getattr(module, name)) for name in module.__all__)
    )


def _is_harmless(thing: Any) -> bool:
    while isinstance(thing, functools.partial):
        thing = thing.func
    if isinstance(thing, type) and issubclass(thing, _KINDS):
        return True
    module, name = getattr(thing, "__module__", None) or "", getattr(thing, "__name__", "")
    if module.partition(".")[0] == "workbench":
        return _is_our_part([*module.split(".")[1:], name])
    return _is_factory(thing, module, name) or _is_own(module)


def _is_factory(thing: Any, module: str, name: str) -> bool:
    """Or a function of tensors alone, as a score or a loss is."""
    match module.split("."):
        case ["timm", "models", *_]:
            return name == "create_model" or sys.modules["timm"].is_model(name)
        case ["torchvision", "models", *_]:
            return name in ("get_model", *sys.modules["torchvision.models"].list_models())
        case ["transformers", *_]:
            return name in ("from_pretrained", "from_config", "for_model") or (
                isinstance(thing, type) and name.endswith("Config")
            )
        case ["torch", *_]:
            is_operator = inspect.isbuiltin(thing) and hasattr(torch.Tensor, name)
            return is_operator or module in ("torch.nn.functional", "torch._C._nn")
    return False


def _is_own(module: str) -> bool:
    """Whether it is a script, lies outside Python's folders, or was installed from a project."""
    package = module.partition(".")[0]
    if module == "__main__":
        return True
    loaded = sys.modules.get(module)
    spec = loaded.__spec__ if loaded else importlib.machinery.PathFinder.find_spec(module)
    file = getattr(loaded, "__file__", None) or (spec and spec.has_location and spec.origin)
    if not file or package == "torch":
        return False
    if not is_installed(file):
        return True
    names = importlib.metadata.packages_distributions().get(package, [])
    origins = (importlib.metadata.distribution(own).read_text("direct_url.json") for own in names)
    return any({"dir_info", "vcs_info"} & json.loads(own or "{}").keys() for own in origins)


def _lies_in(target: str, run: Path) -> bool:
    """Whether importing it would run a file of the run directory. This imports nothing."""
    folders = None
    for part in target.split("."):
        spec = importlib.machinery.PathFinder.find_spec(part, folders)
        if spec is None:
            break
        folders = list(spec.submodule_search_locations or ())
        places = filter(None, (spec.origin, *folders))
        if any(Path(own).resolve().is_relative_to(run.resolve()) for own in places):
            return True
    return False
