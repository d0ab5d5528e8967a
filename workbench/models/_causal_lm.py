"""Hugging Face's causal language models, as they are."""

from typing import Any

import torch
from torch import nn

from workbench._errors import InputError, require_choice, require_type, warn
from workbench.data._hub import loading, located


def causal_lm(
    name: str,
    pretrained: bool = True,
    revision: str | None = None,
    vocab_size: int | None = None,
    context: int | None = None,
    **changes: Any,
) -> nn.Module:
    """Loads a Hugging Face causal language model, in float32. Needs the `transformers` extra.

    Args:
        name: A model on the hub, or a folder that `save_pretrained` wrote.
        pretrained: Whether to load its weights. If not, they are random.
        revision: A branch, a tag or a commit on the hub.
        vocab_size, context: The data's sizes. A model that has no room for them is refused.
        **changes: Keys to set in the model's config.

    Example:
        >>> from transformers import GPT2Config
        >>> GPT2Config(n_embd=24).save_pretrained("tiny")  # stands for "openai-community/gpt2"
        >>> len(wb.models.causal_lm("./tiny", pretrained=False, n_layer=2).transformer.h)
        2
    """
    require_type("pretrained", pretrained, bool, "true or false")
    require_type("revision", revision, str | None, "a branch, a tag or a commit")
    place = located("name", name)
    with loading("model", place, extra="transformers"):
        from transformers import AutoConfig, AutoModelForCausalLM

        origin: dict[str, Any] = {"revision": revision or "main", "trust_remote_code": False}
        # Training has no use for a key-value cache, and a recomputed block would add to it twice.
        config = AutoConfig.from_pretrained(place, use_cache=False, **origin)
        for key, value in changes.items():
            require_choice("key", key, [*config.to_dict(), *config.attribute_map])
            setattr(config, key, value)
        if pretrained:
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                place, config=config, dtype=torch.float32, output_loading_info=True, **origin
            )
            model, report = loaded
            if missing := sorted(report["missing_keys"]):
                raise InputError(f"{place} has no weights for {', '.join(missing[:3])}.")
        else:
            model = AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, trust_remote_code=False
            )
    _require_room(model, place, vocab_size, context, pretrained)
    _require_causal(model.eval(), place)
    return model.train()


def _require_room(
    model: Any, place: str, vocab_size: int | None, context: int | None, pretrained: bool
) -> None:
    longest = getattr(model.config, "max_position_embeddings", None)
    if context and longest and context > longest > 0:
        raise InputError(
            f"{place} takes {longest} tokens at most. Lower data.context from {context}."
        )
    known = len(model.get_input_embeddings().weight)
    mismatch = (
        f"{place} knows {known} tokens, and the data has {vocab_size}. "
        f"Use data=text data.tokenizer={place}."
    )
    if vocab_size and vocab_size > known:
        raise InputError(mismatch)
    if vocab_size and pretrained and 2 * vocab_size < known:  # more than padding explains
        warn(mismatch)


def _require_causal(model: nn.Module, place: str) -> None:
    """transformers also loads BERT as one, which would see the tokens that it is to predict."""
    with torch.no_grad():
        first, second = (model(torch.tensor([[2, last]])).logits[0, 0] for last in (3, 4))
    if (first - second).abs().max() > 1e-4 * first.abs().max():
        raise InputError(f"{place} is not a causal language model: it looks at later tokens.")
