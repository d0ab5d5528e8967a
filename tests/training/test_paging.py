"""A model that is built for FSDP2 lies in a file, and has the values that it would have anyway."""

from pathlib import Path

import pytest
import torch
from torch import nn

import workbench as wb
from tests.packing.hugging_face import tiny
from workbench.training.runtime.paging import paged_weights


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(256, 256), nn.Embedding(256, 256)
        self.third = nn.Parameter(alias := torch.empty(256, 256))
        self.tied = nn.Linear(256, 256)
        self.tied.weight = self.second.weight
        alias.normal_()
        nn.init.trunc_normal_(self.first.weight)
        self.second.weight.data.mul_(self.first.weight.std().item())


def pretrained():
    return wb.models.causal_lm("saved", dtype="bfloat16")


def lies_in_a_deleted_file(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(own, 16) for own in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return line.endswith("(deleted)")


@pytest.mark.parametrize("make", [Awkward, lambda: wb.models.GPT(256, 8), pretrained])
def test_it_has_the_same_values_and_random_state(make):
    if make is pretrained:
        tiny("llama", hidden_size=256, intermediate_size=256).save_pretrained("saved")
    torch.manual_seed(1)
    expected = make().state_dict(), torch.rand(3)
    torch.manual_seed(1)
    with paged_weights():
        model = make()
    torch.testing.assert_close((model.state_dict(), torch.rand(3)), expected, rtol=0, atol=0)
    large = [own for own in model.parameters() if own.numel() >= 2**16]
    assert len(large) >= 3 and all(map(lies_in_a_deleted_file, large))
