"""Turns a config node with a `_target_` into its object."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from hydra.utils import get_object

from workbench._errors import InputError, about, is_out_of_memory, name_of, require_options


def not_a_group(group: str, node: Any) -> InputError:
    return InputError(
        f"{group} is a config group and cannot be set to {node!r}. In an experiment file, "
        f"choose one under `defaults:`, as `- override /{group}: NAME`."
    )


def build(
    group: str, node: Any, offered: Mapping[str, Any] | None = None, may_be_function: bool = False
) -> Any:
    """Calls the group's `_target_` with its keys, and with what it takes of `offered`.

    With `may_be_function`, a function that needs further arguments is itself the result.
    """
    if not isinstance(node, Mapping) or "_target_" not in node:
        raise not_a_group(group, node)
    own = {key: value for key, value in node.items() if key not in ("_target_", "_partial_")}
    try:
        target = get_object(node["_target_"])
        parameters = inspect.signature(target).parameters
    except (ImportError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{group}._target_: cannot load {node['_target_']!r}. {error}") from None
    require_options(target, own, f"{group}.")
    options = {key: value for key, value in (offered or {}).items() if key in parameters}
    options |= {key: build_part(f"{group}.{key}", value) for key, value in own.items()}
    lacking = [
        name
        for name, p in parameters.items()
        if p.default is p.empty
        and name not in options
        and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    ]
    if node.get("_partial_") or (lacking and may_be_function and not isinstance(target, type)):
        return functools.partial(target, **options) if options else target
    if lacking:
        raise InputError(
            f"{group} {name_of(target)} needs {lacking[0]}, which neither the config nor the data "
            f"gives. Choose a {group} that suits the data, or set +{group}.{lacking[0]}=..."
        )
    with about(group):
        try:  # not `instantiate`, which resolves `${...}` again, and makes a dataclass a dict
            return target(**options)
        except InputError:
            raise
        except (ValueError, TypeError, IndexError, RuntimeError) as error:  # torch's own checks
            if is_out_of_memory(error):
                raise InputError(f"there is not enough memory for {own}.") from error
            raise InputError(f"{name_of(target)} refused {own}: {error}") from error


def build_part(key: str, value: Any) -> Any:
    """A plain value, with whatever inside it has a `_target_` built."""
    if not isinstance(value, Mapping):
        return value
    if "_target_" in value:
        given = {name: item for name, item in value.items() if item is not None}
        return build(key, given, may_be_function=True)
    return {name: build_part(f"{key}.{name}", item) for name, item in value.items()}
