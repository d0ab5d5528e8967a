"""Every pattern against brute force, on seeded random shapes, sparsities and ties."""

import itertools
import math
import random

import networkx
import pytest
import torch

import workbench as wb
from tests.oracles import greedy_mask, highest, integers
from workbench.patterns import _kernels, _stack

ADJUSTABLE = ["unstructured", "block:2x3", "block:4x4", "fan_in", "channel"]
ALL = [(p, None) for p in ("2:4", "1:16", "2:4t", "4:8t", "8:2:8")] + [(p, 0.7) for p in ADJUSTABLE]


def cases(seed, multiple=(1, 1)):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = [rng.randint(1, 12 // side + 1) * side for side in multiple]
    return integers(*shape, most=rng.choice([1, 50])), rng.choice([0, 1, 0.5, rng.random()])


@pytest.mark.parametrize("seed", range(25))
def test_unstructured_fan_in_and_channel(seed):
    scores, sparsity = cases(seed)
    rows, columns = scores.shape
    mask = wb.make_mask(scores, "unstructured", sparsity)
    assert torch.equal(mask, highest(scores, scores.numel() - round(sparsity * scores.numel())))
    by_row = [highest(row, columns - round(sparsity * columns)) for row in scores]
    assert torch.equal(wb.make_mask(scores, "fan_in", sparsity), torch.stack(by_row))
    whole_rows = highest(scores.sum(1), rows - round(sparsity * rows))[:, None].expand_as(scores)
    assert torch.equal(wb.make_mask(scores, "channel", sparsity), whole_rows)


@pytest.mark.parametrize("seed", range(25))
def test_blocks(seed):
    scores, sparsity = cases(seed, (2, 3))
    sums = torch.nn.functional.avg_pool2d(scores[None], (2, 3), divisor_override=1)[0]
    kept = highest(sums, sums.numel() - round(sparsity * sums.numel()))
    assert torch.equal(wb.make_mask(scores, "block:2x3", sparsity), kept.kron(torch.ones(2, 3)) > 0)


@pytest.mark.parametrize("seed", range(25))
def test_ragged_blocks_compete_by_their_mean_and_come_nearest_the_budget(seed):
    scores, sparsity = cases(seed)
    mask = wb.make_mask(scores, "block:4x4", sparsity)
    means = {True: [math.inf], False: [-math.inf]}
    for r, c in itertools.product(*(range(0, size, 4) for size in scores.shape)):
        (kept,) = mask[r : r + 4, c : c + 4].unique().tolist()
        means[kept].append(scores[r : r + 4, c : c + 4].mean())
    assert min(means[True]) >= max(means[False])
    assert abs(mask.sum() - (1 - sparsity) * mask.numel()) <= 8.5


@pytest.mark.parametrize("seed", range(25))
def test_v_n_m(seed):
    scores, _ = cases(seed)
    v, n, m = 1 + seed % 5, 1 + seed % 2, 4 + seed % 4
    expected = torch.zeros_like(scores, dtype=torch.bool)
    for r, c in itertools.product(range(0, len(scores), v), range(0, scores.shape[1], m)):
        live = c + highest(scores[r : r + v, c : c + m].sum(0), 4).nonzero().flatten()
        for row in range(r, min(r + v, len(scores))):
            expected[row, live] = highest(scores[row, live], n)
    assert torch.equal(wb.make_mask(scores, f"{v}:{n}:{m}"), expected)
    assert wb.check_mask(expected, f"{v}:{n}:{m}")


def optimum(tile, n):
    """The most entries, and then the highest total, by networkx's min-cost flow."""
    graph = networkx.DiGraph()
    for (r, c), score in zip(
        itertools.product(*map(range, tile.shape)), tile.flatten(), strict=True
    ):
        graph.add_edge("source", ("row", r), capacity=n)
        graph.add_edge(("row", r), ("column", c), capacity=1, weight=-int(score))
        graph.add_edge(("column", c), "sink", capacity=n)
    flow = networkx.max_flow_min_cost(graph, "source", "sink")
    return sum(flow["source"].values()), -networkx.cost_of_flow(graph, flow)


@pytest.mark.parametrize(("n", "m"), [(1, 2), (1, 4), (2, 4), (3, 4), (2, 8), (4, 8), (8, 16)])
@pytest.mark.parametrize("most", [1, 1000])
@pytest.mark.parametrize("edge", [1, 3])
def test_best_is_exact_for_every_m_and_at_ragged_edges(n, m, most, edge):
    scores = integers(2 * m + edge, 2 * m + m - 1, most=most)
    mask = wb.make_mask(scores, f"{n}:{m}t", algorithm="best")
    assert wb.check_mask(mask, f"{n}:{m}t")
    for r, c in itertools.product(*(range(0, size, m) for size in scores.shape)):
        tile, kept = scores[r : r + m, c : c + m], mask[r : r + m, c : c + m]
        assert (kept.sum(), tile[kept].sum()) == optimum(tile, n)


def test_best_equals_the_search_of_all_90_masks_ties_included():
    masks = torch.tensor(list(itertools.product([1.0, 0], repeat=16))).view(-1, 4, 4)
    masks = masks[(masks.sum(1) == 2).all(1) & (masks.sum(2) == 2).all(1)].flatten(1)
    tiles = integers(301, 4, 4, most=2)
    expected = masks[(tiles.flatten(1) @ masks.T).argmax(1)].view(-1, 4, 4).bool()
    mask = wb.make_mask(torch.cat(list(tiles), 1), "2:4t", algorithm="best")
    assert len(masks) == 90 and torch.equal(mask, torch.cat(list(expected), 1))


def test_the_shares_of_a_gaussian_weight_that_are_kept():
    size = torch.randn(512, 512).abs()

    def share(pattern, **options):
        return float(size[wb.make_mask(size, pattern, **options)].sum() / size.sum())

    ours = [share("2:4"), share("2:4t", algorithm="best"), share("2:4t")]
    assert ours == pytest.approx([0.744, 0.703, 0.693], abs=0.005)
    assert share("unstructured", sparsity=0.5) > share("4:8") > share("2:4") > share("1:2")


@pytest.mark.parametrize("algorithm", ["greedy", "best"])
@pytest.mark.parametrize(("pattern", "sparsity"), ALL)
def test_nan_and_infinity_rank_highest_in_a_legal_mask(pattern, sparsity, algorithm):
    scores = torch.rand(16, 48)
    scores[0, 0], scores[9, 20], scores[5, 30:] = math.nan, math.inf, -math.inf
    mask = wb.make_mask(scores, pattern, sparsity, None if pattern == "8:2:8" else algorithm)
    assert mask[0, 0] and mask[9, 20] and wb.check_mask(mask, pattern, sparsity)
    assert wb.check_mask(wb.make_mask(scores * math.nan, pattern, sparsity), pattern, sparsity)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float64, torch.int32, torch.uint8], ids=str
)
@pytest.mark.parametrize(("pattern", "sparsity"), ALL)
def test_any_dtype_and_strides(pattern, sparsity, dtype):
    scores = torch.randint(100, (19, 33)).float()
    other = scores.T.contiguous().T.to(dtype)
    assert torch.equal(*(wb.make_mask(s, pattern, sparsity) for s in (scores, other)))


@pytest.mark.parametrize(("pattern", "sparsity"), ALL)
def test_a_device_that_is_not_the_cpu_and_an_empty_tensor(pattern, sparsity):
    mask = wb.make_mask(torch.empty(16, 48, device="meta"), pattern, sparsity)
    assert (mask.device.type, mask.shape, mask.dtype) == ("meta", (16, 48), torch.bool)
    for shape in ((0, 8), (8, 0)):
        assert wb.make_mask(torch.empty(shape), pattern, sparsity).shape == shape


@pytest.mark.parametrize("pattern", ["unstructured", "fan_in", "channel"])
def test_a_filter_counts_as_one_output(pattern):
    scores = integers(6, 5, 3, 2, most=2)
    flat = wb.make_mask(scores.flatten(1), pattern, 0.6)
    assert torch.equal(wb.make_mask(scores, pattern, 0.6).flatten(1), flat)


@pytest.mark.parametrize("shape", [(67, 9), (3, 203)])
@pytest.mark.parametrize("pattern", ["2:4", "3:8t", "4:2:8"])
def test_choosing_in_pieces_changes_nothing(pattern, shape, monkeypatch):
    scores = integers(*shape)
    whole = wb.make_mask(scores, pattern)
    monkeypatch.setattr(_stack, "_LEAST_PIECE", 16)
    assert torch.equal(wb.make_mask(scores, pattern), whole)


def test_a_large_2to4_mask_takes_the_kernel_or_says_why_not(monkeypatch):
    corner, scores = integers(8, 12), integers(1024, 1027)
    scores[:8, :12] = corner
    mask = wb.make_mask(scores, "2:4t")
    assert torch.equal(mask[:8, :12], greedy_mask(corner, transposable=True))
    monkeypatch.setattr(_kernels, "load", lambda: "there is no compiler")
    with pytest.warns(wb.WorkbenchWarning, match="plain torch.*no compiler"):
        assert torch.equal(wb.make_mask(scores, "2:4t"), mask)
    with pytest.raises(wb.BackendError, match="'best' needs the CPU kernels"):
        wb.make_mask(corner, "2:4t", algorithm="best")


@pytest.mark.parametrize(
    ("rows", "pattern", "sparsity", "holds"),
    [
        (["1100", "1100"], "block:2x2", None, True),
        (["1100", "0110"], "block:2x2", None, False),
        (["1111", "1111"], "block:2x2", 0.5, False),
        (["1010", "0000", "0011"], "fan_in", 0.5, True),
        (["1010", "0001"], "fan_in", None, False),
        (["1111", "0000"], "channel", 0.5, True),
        (["1110", "0000"], "channel", None, False),
        (["1110", "0001"], "unstructured", 0.5, True),
        (["1110", "0011"], "unstructured", 0.5, False),
        (["11000000", "00110000", "01000001"], "2:2:8", None, True),
        (["11000000", "00110000", "01000001"], "3:2:8", None, False),
        (["11100000"], "2:2:8", None, False),
    ],
)
def test_check_mask(rows, pattern, sparsity, holds):
    mask = torch.tensor([list(map(int, row)) for row in rows])
    assert wb.check_mask(mask, pattern, sparsity) == holds


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pattern": "unstructured"}, "needs a sparsity"),
        ({"pattern": "fan_in", "sparsity": 90}, "from 0 to 1"),
        ({"pattern": "fanin"}, "Did you mean 'fan_in'"),
        ({"pattern": "block:4"}, "Did you mean 'block:4x4'"),
        ({"pattern": "block:0x4"}, "from 1 to 65536, not 0"),
        ({"pattern": "64:2:2"}, "N <= 4 <= M"),
        ({"pattern": "64:2:8", "sparsity": 0.5}, "contradicts"),
        ({"pattern": "64:2:8", "algorithm": "best"}, "only algorithm='greedy'"),
        ({"pattern": wb.patterns.Channel(sparsity=0.5), "sparsity": 0.9}, "contradicts"),
        ({"pattern": wb.patterns.Channel}, "not a class"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(wb.InputError, match=message):
        wb.make_mask(torch.rand(4, 4), **options)
