"""Finds the transformers config that describes a shrunk model, if one does."""

import copy
import itertools
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import torch

_FEED_FORWARD = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "d_ff", "hidden_dim")
_MOST_CHANGES = 12  # a model whose layers are all alike has fewer

Shapes = dict[str, torch.Size]


def shapes_of(model: Any) -> Shapes:
    return {key: tensor.shape for key, tensor in model.state_dict().items()}


def described(model: Any, config: Any) -> Shapes:
    """The shapes of a model of this class that is built from the config."""
    with torch.device("meta"):
        return shapes_of(type(model)(copy.deepcopy(config)))


def fitting_config(model: Any) -> Any:
    """With other widths and another number of heads, or None. A head keeps its size."""
    old, new = described(model, model.config), shapes_of(model)
    pairs = (zip(old[key], new[key], strict=False) for key in old.keys() & new.keys())
    changes = {(was, now) for own in pairs for was, now in own if was != now}
    if old.keys() != new.keys() or len(changes) > _MOST_CHANGES:
        return None
    for sizes in _guesses(model.config.get_text_config(), changes):
        config = copy.deepcopy(model.config)
        try:
            config.get_text_config().update(sizes)
            config = type(config).from_dict(config.to_dict())  # which checks it, as a load will
            if described(model, config) == new:
                return config
        except Exception:  # each config has checks and errors of its own
            continue
    return None


def _guesses(config: Any, changes: set[tuple[int, int]]) -> Iterator[dict[str, int]]:
    def scaled(size: int, *seen_as: int) -> list[int]:
        ratios = (Fraction(now, was) for was, now in changes if was in seen_as or not seen_as)
        return sorted({size, *(int(size * own) for own in ratios if (size * own).denominator == 1)})

    width, heads = getattr(config, "hidden_size", 0), getattr(config, "num_attention_heads", 0)
    key = next((own for own in _FEED_FORWARD if hasattr(config, own)), None)
    if not (isinstance(width, int) and isinstance(heads, int) and width and heads and key):
        return
    head, inner = getattr(config, "head_dim", None) or width // heads, getattr(config, key)
    inner, shared = inner or 4 * width, getattr(config, "num_key_value_heads", None)
    choices = scaled(width, width), scaled(heads), scaled(inner, inner, 2 * inner)
    for new_width, new_heads, new_inner in itertools.product(*choices):
        sizes = {"hidden_size": new_width, "num_attention_heads": new_heads, key: new_inner}
        if shared:
            sizes["num_key_value_heads"] = max(1, shared * new_heads // heads)
        if new_width != head * new_heads or "head_dim" in vars(config):
            sizes["head_dim"] = head
        yield sizes
