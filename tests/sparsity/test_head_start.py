"""Calibration passes over finished blocks only where that changes nothing."""

import copy
from collections import Counter

import pytest
import torch
import transformers
from torch import nn

import workbench as wb
from workbench.sparsity.calibration.head_start import HeadStart

DEPTH, WIDTH = 6, 32


class Block(nn.Module):
    def __init__(self, runs):
        super().__init__()
        self.linear, self.runs = nn.Linear(WIDTH, WIDTH), runs

    def forward(self, x, notes=None):
        self.runs["blocks"] += 1
        if notes is not None:
            notes.append(x)
        return x + self.linear(x).tanh()


def chain(blocks, x):
    for block in blocks:
        x = block(x)
    return x


def in_place(blocks, x):
    for block in blocks:
        x = block(x).mul_(0.9)
    return x


def long_skips(blocks, x, when=True):
    seen = []
    for block in blocks:
        seen.append(x := block(x + seen[0] if len(seen) > 2 and when else x))
    return x


def skips_on_some_batches(blocks, x):
    return long_skips(blocks, x, when=len(x) == 7)


def side_effects(blocks, x, read=lambda notes: sum(notes)):
    notes = []
    for place, block in enumerate(blocks):
        x = block(x + read(notes) if place > 2 else x, notes)
    return x


def needed_side_effects(blocks, x):
    return side_effects(blocks, x, lambda notes: notes[2])


def twice(blocks, x):
    return chain(blocks, chain(blocks, x))


def noisy(blocks, x):
    return chain(blocks, x + torch.randn_like(x))


class Stack(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.runs, self.wiring = Counter(), wiring
        self.blocks = nn.ModuleList(Block(self.runs) for _ in range(DEPTH))

    def forward(self, x):
        return self.wiring(self.blocks, x)


def pruned(model, method, batches):
    wb.sparsify(model := copy.deepcopy(model), None, method, "2:4", calibration=batches)
    return model


def assert_as_with_whole_runs(model, method, batches, monkeypatch):
    short = pruned(model, method, batches)
    monkeypatch.setattr(HeadStart, "__contains__", lambda *_: False)
    whole = pruned(model, method, batches)
    torch.testing.assert_close(short.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert not any("forward" in vars(module) for module in short.modules())


@pytest.mark.parametrize("method", ["sparsegpt", "ria"])
@pytest.mark.parametrize(
    "wiring",
    [
        *(chain, in_place, long_skips, skips_on_some_batches),
        *(side_effects, needed_side_effects, twice, noisy),
    ],
)
def test_the_result_is_that_of_running_the_whole_model(wiring, method, monkeypatch):
    torch.manual_seed(0)
    batches = [torch.randn(size, WIDTH) for size in (8, 8, 7, 8)]
    assert_as_with_whole_runs(Stack(wiring), method, batches, monkeypatch)


def test_so_is_that_of_a_transformer(monkeypatch):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=4, **sizes)
    model = transformers.LlamaModel(config)
    batches, taken, take = list(torch.randint(50, (3, 2, 8))), [], HeadStart.taken
    monkeypatch.setattr(HeadStart, "taken", lambda own, i: taken.append(i) or take(own, i))
    assert_as_with_whole_runs(model, "sparsegpt", batches, monkeypatch)
    assert taken == [0, 0, 1, 2] * 2  # the first of each is the trial


def blocks_run(count, tokens):
    return pruned(Stack(chain), "wanda", [torch.randn(tokens, WIDTH)] * count).runs["blocks"]


def test_a_further_batch_runs_three_blocks_for_each():
    # The one before, its own, and the start of the next. The first and the last lack one.
    assert blocks_run(3, 8) - blocks_run(2, 8) == 3 * DEPTH - 2


def test_the_first_batch_too_runs_a_fixed_number_of_blocks_for_each():
    # Two whole passes, and for each block from the third on a trial of its start.
    assert blocks_run(1, 8) == 2 * DEPTH + (3 * DEPTH - 2) + 3 * (DEPTH - 2) - 1


def test_no_more_is_kept_than_the_weights_take():
    tokens = DEPTH * WIDTH // 2  # so two batches' outputs fit
    from_the_start = sum(min(block + 2, DEPTH) for block in range(DEPTH))
    assert blocks_run(3, tokens) - blocks_run(2, tokens) == from_the_start
