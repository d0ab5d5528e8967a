"""The user's own text files."""

import codecs
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from workbench._errors import InputError, require_type, say
from workbench.data._listing import counted, files_in, warn_of_repeats
from workbench.data._python_reference import python_reference
from workbench.data._tokenizers import BYTES, pretrained_tokenizer
from workbench.data._tokens import tokenised
from workbench.data._windows import Windows, check_sizes, three_splits

_Places = str | Path | Sequence[str | Path]
_SUFFIXES = (".txt", ".md", ".rst")
_SPLITS = {"root": "train", "validation": "eval", "test": "test"}


class TextFiles(Windows):
    """Your own text files, cut into windows of tokens. They need not fit in memory.

    Args:
        root: A file, a folder or a list of them. By default, Python's language reference.
        validation, test: The same, for those splits. By default each comes from the end of `root`.
        tokenizer: A Hugging Face tokenizer's name or folder. By default, each byte is a token.
        context: The tokens in a window.
        eval_windows: Validation and test each use up to this many windows. None is all.
        held_out: The share of `root` to set aside for each split that is not given.
        encoding: For files with no byte order mark. By default, UTF-8.
        test_windows: In place of `eval_windows`, for the test.

    Example:
        >>> import pathlib
        >>> _ = pathlib.Path("my.txt").write_text("to be or not to be " * 100)
        >>> wb.data.TextFiles("my.txt", context=16).sizes
        {'vocab_size': 256, 'context': 16}
    """

    def __init__(
        self,
        root: _Places | None = None,
        validation: _Places | None = None,
        test: _Places | None = None,
        tokenizer: str | None = None,
        context: int = 128,
        eval_windows: int | None = 256,
        held_out: float = 0.05,
        encoding: str | None = None,
        test_windows: int | None = None,
    ) -> None:
        check_sizes(context, held_out, eval_windows=eval_windows, test_windows=test_windows)
        if encoding is not None:
            _require_encoding(encoding)
        places = {"root": python_reference() if root is None else root}
        places |= {k: own for k, own in (("validation", validation), ("test", test)) if own}
        files = _apart({key: _files(key, own) for key, own in places.items()})
        warn_of_repeats([file for own in files.values() for file in own])
        coder = BYTES if tokenizer is None else pretrained_tokenizer(tokenizer)
        text = {key: tokenised(own, coder, encoding) for key, own in files.items()}
        if len({own.path for own in text.values()}) < len(text):
            raise InputError("root, validation and test must not be copies of the same text.")
        names = {_SPLITS[key]: f"{key} {place}" for key, place in places.items()}
        splits = three_splits(
            {_SPLITS[k]: own for k, own in text.items()}, names, context, held_out
        )
        super().__init__(splits, coder.vocab_size, context, eval_windows, test_windows)


def _require_encoding(encoding: str) -> None:
    try:
        codecs.lookup(encoding)
    except (LookupError, TypeError):
        raise InputError(f"unknown encoding {encoding!r}. Try utf-8 or cp1252.") from None


def _files(key: str, places: Any) -> list[Path]:
    found, others = [], []
    for place in places if isinstance(places, list | tuple) and places else [places]:
        require_type(key, place, str | Path, "the path of a file or a folder, or a list of them")
        path = Path(place).expanduser()
        if not place or not path.exists():
            raise InputError(f"{key} {str(place)!r} does not exist.")
        there = files_in(path) if path.is_dir() else [path]
        own = [file for file in there if file == path or file.suffix.lower() in _SUFFIXES]
        if not own:
            raise InputError(f"{key} {path} holds no file that ends in {', '.join(_SUFFIXES)}.")
        found += own
        others += there
    if left := sorted(set(others) - set(found)):
        say(
            f"left out {counted(left)}: a folder gives only its {', '.join(_SUFFIXES)} files. "
            f"To read another, name it in data.{key}"
        )
    return found


def _apart(files: dict[str, list[Path]]) -> dict[str, list[Path]]:
    """Validation and test files are not trained on, even if they lie in `root`."""
    held = {file.resolve() for key, own in files.items() if key != "root" for file in own}
    train = [file for file in files["root"] if file.resolve() not in held]
    if not train or len(held) < sum(len(own) for key, own in files.items() if key != "root"):
        raise InputError("root, validation and test must be different files.")
    return {**files, "root": train}
