"""Holds samples out of the training data, for whichever of validation and test has none."""

from collections.abc import Collection

import numpy as np

from workbench._errors import InputError, require_number


def held_out_count(count: int, share: float, splits: int, unit: str = "samples") -> int:
    """How many of `count` go to each of that many `splits`."""
    require_number("held_out", share, 0, 1)
    each = max(1, round(count * share))
    if splits * each >= count:
        raise InputError(
            f"{count} {unit} leave none for training once {splits * each} are held out for "
            "validation and test. Give more data, or lower held_out."
        )
    return each


def split_indices(
    count: int, lacking: Collection[str], share: float, seed: int
) -> dict[str, np.ndarray]:
    """Disjoint indices below `count`, for "train" and for each split that is `lacking`."""
    each = held_out_count(count, share, len(lacking))
    order = np.random.default_rng(seed).permutation(count)
    parts = np.split(order, each * np.arange(1, len(lacking) + 1))
    return dict(zip([*lacking, "train"], map(np.sort, parts), strict=True))
