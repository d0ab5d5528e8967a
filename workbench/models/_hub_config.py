"""Changes a transformers config, and works out again whatever derives from the changed keys."""

import contextlib
import contextvars
import copy
from collections.abc import Iterator, Mapping
from typing import Any

from workbench._errors import require_choice

_deriving = contextvars.ContextVar("deriving", default=True)


@contextlib.contextmanager
def deriving_nothing() -> Iterator[None]:
    """For the runs of a release that left `head_dim` and its like as they were."""
    token = _deriving.set(False)
    try:
        yield
    finally:
        _deriving.reset(token)


def changed(config: Any, changes: Mapping[str, Any]) -> Any:
    """A key that only the text part of a composite config has goes to that part."""
    parts = [key for key in config.sub_configs if hasattr(getattr(config, key, None), "to_dict")]
    text = next((key for key in parts if getattr(config, key) is config.get_text_config()), None)
    own, inner = {}, dict[str, dict[str, Any]]()
    for key, value in changes.items():
        require_choice(
            "key", key, [*_keys(config), *(_keys(getattr(config, text)) if text else ())]
        )
        if key in parts and isinstance(value, Mapping):
            inner.setdefault(key, {}).update(value)
        elif text and key not in _keys(config):
            inner.setdefault(text, {})[key] = value
        else:
            own[config.attribute_map.get(key, key)] = value
    own |= {key: changed(getattr(config, key), values) for key, values in inner.items()}
    if own and _deriving.get():
        return type(config)(**_essentials(config) | own)
    for key, value in own.items():
        setattr(config, key, value)
    return config


def _keys(config: Any) -> list[str]:
    return [*config.to_dict(), *config.attribute_map]


def _essentials(config: Any) -> dict[str, Any]:
    """Its keys, less those whose values it comes to by itself."""
    kept = config.to_dict()

    def built(values: dict[str, Any]) -> dict[str, Any]:
        return type(config)(**copy.deepcopy(values)).to_dict()

    whole = built(kept)
    for key in list(kept):
        rest = {name: value for name, value in kept.items() if name != key}
        with contextlib.suppress(Exception):  # each config has checks and errors of its own
            kept = rest if built(rest) == whole else kept
    return kept
