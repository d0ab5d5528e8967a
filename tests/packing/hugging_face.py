"""A tiny GPT-2, built from a config. transformers takes seconds to import, and every check of CI
collects these tests, so it is imported on use."""

from torch import nn


def gpt2(vocab_size=32, context=8, **options):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    config = GPT2Config(vocab_size=vocab_size, n_positions=context, **sizes, **options)
    return GPT2LMHeadModel(config)


def from_pretrained(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder)


class Logits(nn.Module):
    """As the trainer wants it."""

    def __init__(self, vocab_size, context):
        super().__init__()
        self.lm = gpt2(vocab_size, context)

    def forward(self, tokens):
        return self.lm(tokens).logits


def tiny(kind, **options):
    """A language model of transformers' such as "llama" or "mixtral", in evaluation."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 32}
    sizes |= {"pad_token_id": None, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.2}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | options)).eval()
