import math

import pytest
import torch

import workbench as wb
from tests.oracles import greedy_mask, integers


@pytest.mark.parametrize("transposable", [False, True])
@pytest.mark.parametrize(("n", "m"), [(2, 4), (1, 4), (4, 4), (3, 8), (1, 16)])
@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (16, 32), (18, 35)])
def test_the_mask_is_the_greedy_one_ties_included(n, m, transposable, shape):
    pattern = f"{n}:{m}{'t' * transposable}"
    for scores in (torch.randn(shape), integers(*shape, most=1), integers(*shape).long()):
        mask = wb.make_mask(scores, pattern)
        assert torch.equal(mask, greedy_mask(scores, n, m, transposable))
        assert wb.check_mask(mask, pattern)


def test_eight_numbers():
    scores = torch.tensor([1.0, 5, 3, 2, 7, 7, 7, -9])
    assert wb.make_mask(scores, "2:4").tolist() == [0, 1, 1, 0, 1, 1, 0, 0]


def test_padding_never_displaces_a_real_entry():
    assert wb.make_mask(torch.full((1, 6), -math.inf), "2:4").tolist() == [[1, 1, 0, 0, 1, 1]]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_is_grouped_along_its_input_channels(layout):
    scores = torch.rand(4, 8, 3, 3).to(memory_format=layout)
    mask = wb.make_mask(scores, "2:4")
    for i in range(3):
        for j in range(3):
            assert torch.equal(mask[:, :, i, j], greedy_mask(scores[:, :, i, j]))


def test_check_mask_looks_along_the_right_axes():
    two_columns = torch.tensor([[1.0, -2, 0, 0]] * 4)
    assert wb.check_mask(two_columns, "2:4")
    assert not wb.check_mask(two_columns, "2:4t")
    assert not wb.check_mask(two_columns.T, "2:4")
    assert not wb.check_mask(torch.tensor([[0.0, 0, 0, 0, 1, math.nan, 1]]), "2:4")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pattern": "4:2"}, "N <= M. Did you mean '2:4'"),
        ({"pattern": "2-4"}, "Did you mean '2:4'"),
        ({"pattern": "0:4"}, "at least 1"),
        ({"pattern": 124}, "unknown pattern 124"),
        ({"sparsity": 0.9}, "contradicts pattern '2:4'"),
        ({"algorithm": "gredy"}, "Did you mean 'greedy'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(wb.InputError, match=message):
        wb.make_mask(torch.rand(4, 4), **options)
