"""The running interpreter's standard library, as bytes of source: real text, no download."""

import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch

from workbench._errors import InputError, require_int, require_type
from workbench.data._source import Batch, Split

_HELD_OUT_EVERY = 16  # of each 16 files, one goes to validation and one to test


class PythonSource:
    """Windows of `context` bytes from the top-level .py files of `root`.

    Splits are whole files. Validation and test each use up to `eval_windows` evenly spaced windows.
    """

    task = "next_token"

    def __init__(
        self, context: int = 128, eval_windows: int = 256, root: str | None = None
    ) -> None:
        require_int("context", context)
        require_int("eval_windows", eval_windows)
        require_type("root", root, str | Path | None, "the path of a folder")
        folder = Path(root or sysconfig.get_path("stdlib")).expanduser()
        files = sorted(path for path in folder.glob("*.py") if path.is_file())
        if len(files) < 3:
            raise InputError(
                f"{folder} holds {len(files)} .py files, and at least 3 are needed, one for each "
                "split. Set data.root to a folder of Python source."
            )
        held_out = {"eval": files[1::_HELD_OUT_EVERY], "test": files[2::_HELD_OUT_EVERY]}
        train = [path for path in files if all(path not in own for own in held_out.values())]
        self._text = {split: _read(own) for split, own in {"train": train, **held_out}.items()}
        for split, text in self._text.items():
            if len(text) <= context:
                raise InputError(
                    f"context must be less than the {len(text)} bytes of the {split} split of "
                    f"{folder}, not {context}."
                )
        self._context, self._eval_windows = context, eval_windows
        self.sizes: Mapping[str, int] = {"vocab_size": 256, "context": context}

    def training_batch(self, step: int, batch_size: int, seed: int) -> Batch:
        text = self._text["train"]
        random = np.random.default_rng([seed, step])
        return self._windows(text, random.integers(len(text) - self._context, size=batch_size))

    def batches(self, split: Split, batch_size: int) -> Iterator[Batch]:
        text = self._text[split]
        available = (len(text) - 1) // self._context
        count = min(available, self._eval_windows)
        starts = np.arange(count) * available // count * self._context
        for first in range(0, count, batch_size):
            yield self._windows(text, starts[first : first + batch_size])

    def _windows(self, text: np.ndarray, starts: np.ndarray) -> Batch:
        windows = torch.from_numpy(text[starts[:, None] + np.arange(self._context + 1)]).long()
        return windows[:, :-1], windows[:, 1:]


def _read(files: list[Path]) -> np.ndarray:
    try:
        return np.frombuffer(b"".join(path.read_bytes() for path in files), np.uint8)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}.") from None
