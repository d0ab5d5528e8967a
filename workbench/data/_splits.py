"""Holds samples out of the training data, for whichever of validation and test has none."""

import re
from collections.abc import Collection

import numpy as np

from workbench._errors import InputError, require_number

# What people call each split, in the name of a folder or an array.
SPELLINGS = {
    "train": ("train", "training"),
    "eval": ("val", "valid", "validation", "dev", "eval"),
    "test": ("test", "testing"),
}


def hinted_split(name: str) -> str | None:
    """The split that a name such as `training_set`, `segTest` or `xval` seems to stand for."""
    words = " ".join(re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()
    for split, spellings in SPELLINGS.items():
        if re.search(rf"\b[xy]?({'|'.join(spellings)})(set|data|[xy])?\b", words):
            return split
    return None


def split_indices(
    count: int, lacking: Collection[str], share: float, seed: int
) -> dict[str, np.ndarray]:
    """Disjoint indices below `count`, for "train" and for each split that is `lacking`."""
    require_number("held_out", share, 0, 1)
    each = max(1, round(count * share))
    if each * len(lacking) >= count:
        raise InputError(
            f"{count} samples leave none for training once {each * len(lacking)} are held out for "
            "validation and test. Give more data, or lower held_out."
        )
    order = np.random.default_rng(seed).permutation(count)
    parts = np.split(order, each * np.arange(1, len(lacking) + 1))
    return dict(zip([*lacking, "train"], map(np.sort, parts), strict=True))
