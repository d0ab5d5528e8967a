"""The limits on a YAML file, checked before anything is built from it."""

from pathlib import Path
from typing import Any

import yaml

from workbench._errors import InputError

LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # ten times as fast
_DEEPEST, _MOST_VALUES = 32, 50_000


def require_bounded(content: Any, path: Path) -> None:
    """An alias counts as all that it stands for, which a few lines can make billions."""
    count = 0
    # For each collection that is open: its anchor, the count before it, and the depth it reaches.
    opened: list[list[Any]] = [[None, 0, 0]]
    anchors: dict[str | None, tuple[int, int]] = {}
    for event in yaml.parse(content, LOADER):
        size = depth = 0
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append([event.anchor, count, 0])
            size = 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, inner = opened.pop()
            anchors[anchor] = count - before, (depth := inner + 1)
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == own[0] for own in opened):
                raise InputError(f"{path} includes itself, through *{event.anchor}.")
            size, depth = anchors.get(event.anchor, (1, 0))
        elif isinstance(event, yaml.ScalarEvent):
            size = 1
        count, opened[-1][2] = count + size, max(opened[-1][2], depth)
        if len(opened) - 1 + depth > _DEEPEST:
            raise InputError(f"{path} is nested more than {_DEEPEST} deep.")
        if count > _MOST_VALUES:
            raise InputError(f"{path} holds over {_MOST_VALUES:,} values, counting its aliases.")
