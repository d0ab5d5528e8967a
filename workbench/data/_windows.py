"""Text as windows of tokens, each with its successors as targets."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch

from workbench.data._source import Batch, Split
from workbench.data._tokens import Tokens


class Windows:
    """Training draws windows at random. Validation and test each use up to `eval_windows` of them,
    evenly spaced and with no overlap, or with None all that fit.
    """

    task = "next_token"

    def __init__(
        self,
        splits: Mapping[str, np.ndarray | Tokens],
        vocab_size: int,
        context: int,
        eval_windows: int | None,
    ) -> None:
        self._text, self._context, self._eval_windows = splits, context, eval_windows
        self.sizes: Mapping[str, int] = {"vocab_size": vocab_size, "context": context}

    def training_batch(self, step: int, batch_size: int, seed: int) -> Batch:
        """As `Datasets.training_batch`."""
        text = self._text["train"]
        random = np.random.default_rng([seed, step])
        return self._windows(text, random.integers(len(text) - self._context, size=batch_size))

    def batches(self, split: Split, batch_size: int) -> Iterator[Batch]:
        """As `Datasets.batches`."""
        text = self._text[split]
        available = (len(text) - 1) // self._context
        count = min(available, self._eval_windows or available)
        starts = np.arange(count) * available // count * self._context
        for first in range(0, count, batch_size):
            yield self._windows(text, starts[first : first + batch_size])

    def _windows(self, text: np.ndarray | Tokens, starts: np.ndarray) -> Batch:
        places = starts[:, None] + np.arange(self._context + 1)
        windows = torch.from_numpy(text[places].astype(np.int64))
        return windows[:, :-1], windows[:, 1:]
