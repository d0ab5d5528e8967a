"""The benchmark's results, which reach their file row by row, so that a stopped run keeps them."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from workbench._files import write_atomically

FORMAT = 1


class Results:
    def __init__(self, path: Path | None) -> None:
        self.content: dict[str, Any] = {"format": FORMAT, "complete": False, "speed": []}
        self._path = path
        # A pipe, or a link such as /dev/stdout, cannot be replaced, and is written once.
        self._once = path is not None and (
            path.is_symlink() or (path.exists() and not path.is_file())
        )

    def set(self, part: str, value: Any) -> None:
        self.content[part] = value
        if self._path and not self._once:
            write_atomically(self._path, self.json().encode())

    def extend(self, part: str, rows: Iterable[Any]) -> None:
        for row in rows:
            self.set(part, [*self.content.get(part, ()), row])

    def finish(self) -> None:
        self.set("complete", True)
        if self._path and self._once:
            self._path.write_text(self.json())

    def json(self) -> str:
        return json.dumps(self.content, indent=1)
