"""Random data and weights, in the shapes of those that the shipped experiments download."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from workbench.data._images import Images
from workbench.data._mnist import CLASSES, VALIDATION_SHARE
from workbench.data._windows import Windows
from workbench.training.config.settings import Settings
from workbench.training.config.user_objects import UserObjects

_GPT2 = "openai-community/gpt2"
_IMAGES, _SIDE, _TOKENS = 4096, 28, 65_536


def stand_ins(settings: Settings) -> UserObjects:
    data = settings.data
    if data["_target_"] == "workbench.data.FashionMNIST":
        return UserObjects(data=_fashion())
    if settings.model.get("name") == _GPT2:
        model = _gpt2(settings.model)
        known = len(model.get_input_embeddings().weight)
        text = np.random.default_rng(0).integers(known, size=_TOKENS)
        splits = dict.fromkeys(("train", "eval", "test"), text)
        return UserObjects(
            model, data=Windows(splits, known, data["context"], data["eval_windows"])
        )
    return UserObjects()


def _fashion() -> Images:
    images = torch.randint(256, (_IMAGES, 1, _SIDE, _SIDE), dtype=torch.uint8)
    split = images, torch.randint(CLASSES, (_IMAGES,))
    pixels = images.float()
    mean, deviation = float(pixels.mean()), float(pixels.std())
    return Images(split, split, CLASSES, VALIDATION_SHARE, [mean], [deviation])


def _gpt2(node: Mapping[str, Any]) -> Any:
    """The defaults of its config class are the published model's sizes."""
    from transformers import GPT2Config, GPT2LMHeadModel

    loading = "_target_", "name", "pretrained", "revision"
    changes = {key: value for key, value in node.items() if key not in loading}
    return GPT2LMHeadModel(GPT2Config(use_cache=False, **changes))
