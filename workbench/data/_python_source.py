"""The running interpreter's standard library, as bytes of source: real text, no download."""

import sysconfig
from pathlib import Path

import numpy as np

from workbench._errors import InputError, require_int, require_type
from workbench.data._windows import Windows

_HELD_OUT_EVERY = 16  # of each 16 files, one goes to validation and one to test


class PythonSource(Windows):
    """Python's standard library as bytes: real text, with no download. Splits are whole files.

    Args:
        context: The bytes in a window.
        eval_windows: Validation and test each use up to this many windows, evenly spaced.
        root: Another folder, whose top-level `.py` files are read instead.

    Example:
        >>> wb.data.PythonSource(context=32).sizes
        {'vocab_size': 256, 'context': 32}
    """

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
        splits = {split: _read(own) for split, own in {"train": train, **held_out}.items()}
        for split, text in splits.items():
            if len(text) <= context:
                raise InputError(
                    f"context must be less than the {len(text)} bytes of the {split} split of "
                    f"{folder}, not {context}."
                )
        super().__init__(splits, 256, context, eval_windows)


def _read(files: list[Path]) -> np.ndarray:
    try:
        return np.frombuffer(b"".join(path.read_bytes() for path in files), np.uint8)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}.") from None
