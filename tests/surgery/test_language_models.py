"""Shrinking through RMSNorm and a sliced QKV, and the config that an export then gets."""

import copy
import json

import pytest
import torch
from torch import nn

import workbench as wb
from tests.packing.hugging_face import from_pretrained, gpt2, tiny
from workbench.surgery.resize import structure

TOKENS = torch.arange(24).view(2, 12) % 31


def built(kind, **options):
    model = tiny(kind, rms_norm_eps=1e-12, use_cache=False, **options)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    return model


@pytest.mark.parametrize("kind", ["llama", "phi3", "qwen3", "gemma2"])
def test_dead_channels_of_the_width_go_with_no_change_of_the_output(kind):
    model = built(kind, head_dim=8, tie_word_embeddings=False)
    for name, weight in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight.data[::4] = 0
    model.model.embed_tokens.weight.data[:, ::4] = 0
    expected = model(TOKENS).logits
    wb.shrink(model, TOKENS, keep={"model.embed_tokens": [i for i in range(32) if i % 4]})
    assert model.model.norm.weight.shape == (24,) and model.lm_head.weight.shape == (64, 24)
    torch.testing.assert_close(model(TOKENS).logits, expected, rtol=1e-4, atol=1e-4)


def test_so_do_those_of_torchs_own_norm():
    model, x = (
        nn.Sequential(nn.Linear(4, 8, False), nn.RMSNorm(8, 0), nn.Linear(8, 3)),
        torch.randn(5, 4),
    )
    model[0].weight.data[6:] = 0
    expected = model(x)
    torch.testing.assert_close(wb.shrink(model, x, keep={"0": range(6)})(x), expected)


@pytest.mark.parametrize("shared", [2, 4])
def test_heads_go_from_a_sliced_qkv(shared):
    model = built("phi3", num_key_value_heads=shared)
    attention, fresh = model.model.layers[0].self_attn, copy.deepcopy(model)
    half = shared * 4
    keep = [*range(16, 32), *range(32 + half, 32 + 2 * half), *range(32 + 3 * half, 32 + 4 * half)]
    masked = copy.deepcopy(model)
    masked.model.layers[0].self_attn.o_proj.weight.data[:, :16] = 0
    wb.shrink(model, TOKENS, keep={"model.layers.0.self_attn.qkv_proj": keep})
    assert attention.qkv_proj.out_features == len(keep) and attention.o_proj.in_features == 16
    assert model.config.num_attention_heads == 4  # which the other block still reads
    torch.testing.assert_close(model(TOKENS).logits, masked(TOKENS).logits, rtol=1e-4, atol=1e-4)
    wb.save_packed(model, "packed")
    assert torch.equal(wb.load_packed("packed", fresh)(TOKENS).logits, model(TOKENS).logits)


def test_slices_at_places_that_the_code_fixes_stay_right():
    class Parts(nn.Module):
        def __init__(self):
            super().__init__()
            self.both, self.left, self.right = nn.Linear(4, 12), nn.Linear(4, 2), nn.Linear(8, 2)

        def forward(self, x):
            y = self.both(x)
            return self.left(y[:, :4]) + self.right(y[:, 4:])

    model = wb.shrink(Parts(), torch.randn(3, 4), sparsity=0.5)
    assert model.left.in_features == 4 and model.right.in_features < 8
    assert wb.shrink_report(model).difference < 1e-6


@pytest.mark.parametrize("kind", ["llama", "phi3", "gpt2"])
def test_an_evenly_shrunk_model_loads_in_stock_transformers(kind):
    model = gpt2(64, 16, use_cache=False).eval() if kind == "gpt2" else built(kind)
    wb.shrink(model, TOKENS, sparsity=0.5)
    config = model.config.to_dict()
    assert "huggingface" in wb.export_model(model, "out", TOKENS).written
    opened = from_pretrained("out/huggingface")
    assert opened.num_parameters() == model.num_parameters() and structure(opened) == {}
    assert model.config.to_dict() == config != json.loads(opened.config.to_json_string(False))
    assert opened.config.num_attention_heads == config.get("num_attention_heads", 2) // 2
    torch.testing.assert_close(opened(TOKENS).logits, model(TOKENS).logits)
    assert opened.generate(
        TOKENS[:1], max_new_tokens=2, min_new_tokens=2, use_cache=True
    ).shape == (1, 14)


def test_an_unevenly_shrunk_one_says_why_not():
    model = wb.shrink(built("llama"), TOKENS, keep={"model.layers.0.mlp.up_proj": range(8)})
    assert "config does not give" in wb.export_model(model, "out", TOKENS).skipped["huggingface"]


def test_nor_one_whose_function_would_follow_the_new_config():
    model = wb.shrink(built("gemma2", head_dim=8), TOKENS, sparsity=0.5)  # it scales by its width
    report = wb.export_model(model, "out", TOKENS)
    assert "computes something else" in report.skipped["huggingface"]
    assert "packed.safetensors" in report.written
