"""What makes text into tokens: its UTF-8 bytes, or a Hugging Face tokenizer."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from workbench._errors import InputError
from workbench.data._hub import loading, located


@dataclass(frozen=True)
class Tokenizer:
    encode: Callable[[str], np.ndarray]
    vocab_size: int
    identity: str  # differs if the tokens could
    separator: tuple[int, ...] = ()  # goes between files
    marked: Callable[[str], np.ndarray] | None = None

    def encode_marked(self, text: str) -> np.ndarray:
        """With the special tokens that the tokenizer adds to a text, such as one at its start."""
        return (self.marked or self.encode)(text)


BYTES = Tokenizer(lambda text: np.frombuffer(text.encode(), np.uint8), 256, "bytes")


def pretrained_tokenizer(name: str) -> Tokenizer:
    place = located("tokenizer", name)
    with loading("tokenizer", place, extra="transformers"):
        from transformers import AutoTokenizer

        own = AutoTokenizer.from_pretrained(place, trust_remote_code=False)
    if len(own) <= len(own.all_special_tokens):  # what a folder with a model alone gives
        raise InputError(
            f"{place} has no tokenizer. Save one there, or name one with data.tokenizer."
        )

    def encode(text: str, marked: bool = False) -> np.ndarray:
        return np.array(own.encode(text, add_special_tokens=marked, verbose=False), np.int64)

    vocabulary = own.get_vocab()
    rules = own.backend_tokenizer.to_str() if own.is_fast else sorted(vocabulary.items())
    separator = () if own.eos_token_id is None else (own.eos_token_id,)
    identity = hashlib.sha256(repr((type(own).__name__, rules, separator)).encode()).hexdigest()
    size = max(vocabulary.values()) + 1
    return Tokenizer(encode, size, identity, separator, lambda text: encode(text, marked=True))
