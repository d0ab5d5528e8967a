"""Holds samples out of the training data, for whichever of validation and test has none."""

from collections.abc import Collection

import numpy as np

from workbench._errors import InputError, require_number

# What people call each split, in the name of a folder or an array.
SPELLINGS = {
    "train": ("train", "training"),
    "eval": ("val", "valid", "validation", "dev", "eval"),
    "test": ("test", "testing"),
}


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
