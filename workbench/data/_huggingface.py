"""Text from Hugging Face's `datasets`."""

import hashlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from workbench._errors import InputError, require_choice, require_type
from workbench.data._hub import loading, located
from workbench.data._splits import SPELLINGS
from workbench.data._tokenizers import BYTES, Tokenizer, pretrained_tokenizer
from workbench.data._tokens import Tokens, cached
from workbench.data._windows import Windows, check_sizes, three_splits

_ROWS = 1000  # tokenised at a time
_BETWEEN_ROWS = "\n\n"
_KEYS = {"train": "train", "eval": "validation", "test": "test"}


class HuggingFaceText(Windows):
    """A text data set of Hugging Face's, cut into windows of tokens. Needs the `datasets` extra.

    Args:
        name: A name on the hub, a folder from `save_to_disk`, or data files: one, or their folder.
        subset: Which of the data set's configurations, such as "wikitext-2-raw-v1".
        column: The one that holds the text. Its rows are joined by a blank line.
        train, validation, test: Splits, such as "train" or "train[:1%]". By default the data set's
            own, and the end of the training text for one that it lacks.
        tokenizer: A Hugging Face tokenizer's name or folder. By default, each byte is a token.
        context: The tokens in a window.
        eval_windows: Validation and test each use up to this many windows. None is all.
        test_windows: In place of `eval_windows`, for the test.
        held_out: The share of the training text to set aside for each split that is lacking.
        protocol: With "sparsegpt", the test's perplexity is that of the SparseGPT and Wanda papers.

    Example:
        >>> import pathlib
        >>> _ = pathlib.Path("my.jsonl").write_text('{"text": "to be or not to be"}\\n' * 100)
        >>> wb.data.HuggingFaceText("./my.jsonl", context=16).sizes
        {'vocab_size': 256, 'context': 16}
    """

    def __init__(
        self,
        name: str | Path,
        subset: str | None = None,
        column: str = "text",
        train: str | None = None,
        validation: str | None = None,
        test: str | None = None,
        tokenizer: str | None = None,
        context: int = 128,
        eval_windows: int | None = 256,
        test_windows: int | None = None,
        held_out: float = 0.05,
        protocol: str = "windows",
    ) -> None:
        check_sizes(context, held_out, eval_windows=eval_windows, test_windows=test_windows)
        require_choice("protocol", protocol, ["windows", "sparsegpt"])
        if (as_papers := protocol == "sparsegpt") and context < 2:
            raise InputError(
                "protocol=sparsegpt needs a context of 2 or more. The papers use 2048."
            )
        sets = _splits(name, subset, {"train": train, "eval": validation, "test": test})
        coder = BYTES if tokenizer is None else pretrained_tokenizer(tokenizer)
        text = {
            key: _tokens(own, column, coder, whole=as_papers and key != "train")
            for key, own in sets.items()
        }
        if len({own.path for own in text.values()}) < len(text):
            raise InputError("train, validation and test must not be the same text.")
        names = {key: f"the {_KEYS[key]} split of {name}" for key in text}
        splits = three_splits(text, names, context, held_out)
        super().__init__(splits, coder.vocab_size, context, eval_windows, test_windows)
        if as_papers:  # a window's last token is only predicted, and its first is not
            self._inputs, self._most["test"] = context - 1, test_windows


def _splits(name: Any, subset: str | None, wanted: dict[str, str | None]) -> dict[str, Any]:
    require_type("subset", subset, str | None, "the name of one of the data set's configurations")
    is_file = isinstance(name, str | Path) and Path(name).expanduser().is_file()
    place = str(Path(name).expanduser().absolute()) if is_file else located("name", name)
    with loading("data set", place, extra="datasets"):
        import datasets

        path = Path(place)
        try:
            if is_file:
                loaded: Any = datasets.load_dataset(str(path.parent), data_files=place)
            elif any((path / own).is_file() for own in ("dataset_dict.json", "state.json")):
                loaded = datasets.load_from_disk(place)
            else:
                loaded = datasets.load_dataset(place, subset)
        except datasets.exceptions.DatasetGenerationError as error:  # which names no cause
            raise InputError(
                f"cannot read {place}: {error.__cause__}. Data files must be well formed, in UTF-8."
            ) from error
        every = loaded if isinstance(loaded, dict) else {"train": loaded}
        found: dict[str, list[tuple[str, range]]] = {}
        for key, split in wanted.items():
            require_type(_KEYS[key], split, str | None, "a split, such as train or train[:1%]")
            usual = next((own for own in SPELLINGS[key] if own in every), None)
            if split or usual or key == "train":
                found[key] = _stretches(every, split or usual or key)
        _require_apart([own for parts in found.values() for own in parts])
        return {
            key: datasets.concatenate_datasets([every[own].select(rows) for own, rows in parts])
            for key, parts in found.items()
        }


def _require_apart(stretches: list[tuple[str, range]]) -> None:
    for (name, a), (other, b) in itertools.combinations(stretches, 2):
        if name == other and max(a.start, b.start) < min(a.stop, b.stop):
            raise InputError(f"train, validation and test must not share rows, as of {name!r}.")


def _stretches(every: dict[str, Any], spelling: str) -> list[tuple[str, range]]:
    import datasets

    require_choice("split", spelling.partition("[")[0], every)
    sizes = {name: len(own) for name, own in every.items()}
    parts = datasets.ReadInstruction.from_spec(spelling).to_absolute(sizes)
    return [(own.splitname, range(own.from_, own.to)) for own in parts]


def _tokens(rows: Any, column: str, tokenizer: Tokenizer, whole: bool) -> Tokens:
    """With `whole`, in one call of the tokenizer, which may put its own token at the start."""
    require_choice("column", column, rows.column_names)
    if getattr(kind := rows.features[column], "dtype", None) not in ("string", "large_string"):
        raise InputError(f"column {column!r} must hold text, and holds {kind}.")

    def texts() -> Iterator[str]:
        for number, batch in enumerate(rows.select_columns(column).iter(_ROWS)):
            joined = _BETWEEN_ROWS.join(own or "" for own in batch[column])
            yield _BETWEEN_ROWS * bool(number) + joined

    def chunks() -> Iterator[np.ndarray]:
        if whole:
            return iter([tokenizer.encode_marked("".join(texts()))])
        return map(tokenizer.encode, texts())

    digest = hashlib.sha256()
    for text in texts():
        digest.update(text.encode())
    return cached((whole, digest.hexdigest()), tokenizer, f"{len(rows):,} rows", chunks)
