"""Text files as one file of tokens in the cache, which is written once and never held in memory."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from workbench import _paths
from workbench._errors import InputError, say
from workbench._files import open_atomically
from workbench.data._text_file import pieces
from workbench.data._tokenizers import Tokenizer

_FORMAT = 1  # raise it when the same files would give other tokens


@dataclass(frozen=True)
class Tokens:
    """A stretch of a file of tokens."""

    path: Path
    dtype: np.dtype
    stretch: range

    def __len__(self) -> int:
        return len(self.stretch)

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        # Mapped afresh each time, or every page ever read would count as the process's own.
        return np.asarray(np.memmap(self.path, self.dtype, "r")[self.stretch.start + places])

    def split(self, last: int) -> tuple["Tokens", "Tokens"]:
        """All but the `last` tokens, and those."""
        return (
            Tokens(self.path, self.dtype, self.stretch[:-last]),
            Tokens(self.path, self.dtype, self.stretch[-last:]),
        )


def tokenised(files: Sequence[Path], tokenizer: Tokenizer, encoding: str | None) -> Tokens:
    """The cache goes by the files' content, so an edit is noticed and a move costs nothing."""

    def chunks() -> Iterator[np.ndarray]:
        for number, file in enumerate(files):
            if number:
                yield np.array(tokenizer.separator)
            yield from map(tokenizer.encode, pieces(file, encoding))

    what = f"{files[0]}" + (f" and {len(files) - 1} more" if len(files) > 1 else "")
    return cached((encoding, [_digest(file) for file in files]), tokenizer, what, chunks)


def cached(
    source: tuple[object, ...],
    tokenizer: Tokenizer,
    what: str,
    chunks: Callable[[], Iterator[np.ndarray]],
) -> Tokens:
    """`source` differs if the text could."""
    dtype = np.min_scalar_type(tokenizer.vocab_size - 1).newbyteorder("<")
    recipe = (_FORMAT, tokenizer.identity, *source)
    path = _paths.cache() / "tokens" / f"{hashlib.sha256(repr(recipe).encode()).hexdigest()}.bin"
    try:
        if not path.is_file():
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):  # of several ranks or jobs, one does the work
                if not path.is_file():
                    say(f"tokenising {what}")
                    with open_atomically(path) as out:
                        out.writelines(own.astype(dtype).tobytes() for own in chunks())
    except OSError as error:
        raise InputError(
            f"cannot write tokens to {path.parent}: {error.strerror}. "
            "WORKBENCH_CACHE chooses another folder."
        ) from None
    return Tokens(path, dtype, range(path.stat().st_size // dtype.itemsize))


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
