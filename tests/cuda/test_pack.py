"""The pack kernel's bytes, against torch's conversion and CUTLASS's own layout function."""

import ctypes
import math

import pytest
import torch
from torch.nn.functional import pad
from torch.sparse import _semi_structured_conversions as conversions

from tests.cuda import host
from tests.oracles import greedy_mask, integers
from workbench.backends.mvue import estimate_rows, hashed_draws
from workbench.native import cuda

pytestmark = pytest.mark.cuda

F16, B16, F32 = torch.float16, torch.bfloat16, torch.float32
TYPES = [(B16, B16), (F16, F16), (F32, B16), (F32, F16)]
SPECIAL = [0.0, -0.0, 1, -1, 2**-20, math.inf, -math.inf, math.nan, -math.nan]
WEIGHTS = {
    "gaussian": torch.randn,
    "ties": lambda *shape: integers(*shape, most=2),
    "zeros": torch.zeros,
    "special": lambda *shape: torch.tensor(SPECIAL)[torch.randint(len(SPECIAL), shape)],
}
SHAPES = [(1, 1), (3, 5), (17, 9), (128, 128), (130, 263), (257, 120)]


@pytest.fixture(params=["sm_80", "sm_90a"])
def kernels(request):
    return cuda.CudaKernels(host.chosen_library(request.param), host.HostGpu(request.param))


def in_blocks(matrix, value=0):
    return pad(matrix, (0, -matrix.shape[1] % 128, 0, -matrix.shape[0] % 128), value=value)


def expected_metadata(kernels, mask):
    _, words = conversions.sparse_semi_structured_from_dense_cutlass(mask.half().contiguous())
    if kernels.gpu.capability < (9, 0):
        return words.flatten().view(torch.uint8)
    offsets = conversions._calculate_meta_reordering_scatter_offsets(
        *words.shape, torch.int16, "cpu"
    )
    bits = words.flatten()[offsets, None] >> torch.arange(16) & 1  # in row-major order again
    places = torch.empty(mask.numel(), dtype=torch.int64)
    ctypes.CDLL(str(kernels.path)).metadata_bits(*mask.shape, ctypes.c_void_p(places.data_ptr()))
    placed = torch.full_like(places, -1).scatter(0, places, bits.flatten())
    return (placed.view(-1, 8) << torch.arange(8)).sum(1).byte()


def assert_packed(kernels, packed, weight, mask):
    """`weight` and `mask` are padded. torch takes the non-zeros for the mask, and we may keep a
    zero, so it is asked where each value comes from."""
    size, places = weight.numel(), torch.arange(weight.shape[1]) % 4 + 1
    slots, _ = conversions.sparse_semi_structured_from_dense_cutlass((mask * places).half())
    slots = slots.long().view(len(weight), -1, 2)
    taken = weight.reshape(len(weight), -1, 4).gather(-1, (slots - 1).clamp(min=0))
    values = torch.where(slots > 0, taken, 0).flatten()
    torch.testing.assert_close(
        packed[:size].view(weight.dtype), values, rtol=0, atol=0, equal_nan=True
    )
    assert torch.equal(packed[size : size // 8 * 9], expected_metadata(kernels, mask))
    assert packed[size // 8 * 9 :].tolist() == [0] * (size // 128**2)


def pack_both(kernels, weight, rule, dtype):
    transposed = torch.full((cuda.packed_bytes(*weight.shape),), 0xFF, dtype=torch.uint8)
    return kernels.pack(weight, rule, dtype, transposed), transposed


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize("by_sign", [False, True])
@pytest.mark.parametrize(
    ("shape", "types"), list(zip(SHAPES, [*TYPES, *TYPES], strict=False)), ids=str
)
def test_prune_and_pack(kernels, kind, by_sign, shape, types):
    weight = WEIGHTS[kind](*shape).to(types[0])
    scores = in_blocks(weight.float(), -math.inf) if by_sign else in_blocks(weight.float().abs())
    mask, wide = greedy_mask(scores, transposable=True), in_blocks(weight.to(types[1]))
    rule = cuda.BY_SIGN if by_sign else cuda.BY_MAGNITUDE
    packed, transposed = pack_both(kernels, weight, rule, types[1])
    assert_packed(kernels, packed, wide, mask)
    assert_packed(kernels, transposed, wide.T, mask.T.contiguous())
    assert torch.equal(kernels.pack(weight, rule, types[1]), packed)


@pytest.mark.parametrize(("source", "dtype"), TYPES, ids=str)
def test_the_whole_buffer_is_torchs_with_tiles_that_keep_seven(kernels, source, dtype):
    weight = (torch.randn(256, 128).sign() * (0.5 + torch.rand(256, 128))).to(source)
    mask = greedy_mask(weight.float().abs(), transposable=True)
    assert (mask.view(64, 4, 32, 4).sum((1, 3)) == 7).sum() > 100
    pruned = torch.where(mask, weight, 0).to(dtype)
    for ours, matrix in zip(
        pack_both(kernels, weight, cuda.BY_MAGNITUDE, dtype), (pruned, pruned.T), strict=True
    ):
        values, _ = conversions.sparse_semi_structured_from_dense_cutlass(matrix.contiguous())
        wanted = values.flatten().view(torch.uint8), expected_metadata(kernels, matrix != 0)
        assert torch.equal(ours[:-2], torch.cat(wanted))


def test_an_fp32_weight_is_ranked_before_it_is_rounded(kernels):
    weight = torch.tensor([[1, 1 + 1e-4, 1 + 2e-4, 1 + 3e-4]])
    packed = kernels.pack(weight, cuda.BY_MAGNITUDE, B16)
    assert packed[128 * 128] & 0xF == 2 | 3 << 2


@pytest.mark.parametrize("transposable", [False, True])
@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize(("shape", "types"), list(zip(SHAPES[2:], TYPES, strict=True)), ids=str)
def test_a_given_mask_with_groups_of_none_one_and_two(kernels, transposable, kind, shape, types):
    given = greedy_mask(torch.rand(shape), transposable=transposable) & (torch.rand(shape) < 0.7)
    weight = torch.where(given, WEIGHTS[kind](*shape), 0).to(types[0])
    wide, mask = in_blocks(weight.to(types[1])), in_blocks(weight) != 0
    assert_packed(kernels, kernels.pack(weight, cuda.NON_ZEROS, types[1]), wide, mask)
    if transposable:
        _, transposed = pack_both(kernels, weight, cuda.NON_ZEROS, types[1])
        assert_packed(kernels, transposed, wide.T, mask.T.contiguous())


@pytest.mark.parametrize("entries", [(0, 1, 2), (0, 1, 3), (0, 2, 3), (1, 2, 3), (0, 1, 2, 3)])
@pytest.mark.parametrize("along_a_row", [False, True])
def test_a_line_with_too_many_raises_its_blocks_flag(kernels, entries, along_a_row):
    weight = torch.zeros(256, 384, dtype=B16)
    tile = weight[60:64, 300:304]
    (tile if along_a_row else tile.T)[2, list(entries)] = 1
    flags = [
        cuda.overfull_flags(packed, 256, 384).tolist()
        for packed in (
            kernels.pack(weight, cuda.NON_ZEROS, B16),
            *pack_both(kernels, weight, cuda.NON_ZEROS, B16),
        )
    ]
    assert flags == [[0, 0, along_a_row, 0, 0, 0], [0, 0, 1, 0, 0, 0], [0, 0, 0, 0, 1, 0]]


def test_any_strides(kernels):
    wide = torch.randn(40, 72).bfloat16()
    for view in (
        wide[:, :64],
        wide[:, 1:65],
        wide[::2],
        wide[:, ::2],
        wide.T,
        wide[:1].expand(9, 72),
    ):
        ours, plain = (
            kernels.pack(w, cuda.BY_MAGNITUDE, B16)
            for w in (view, view.clone(memory_format=torch.contiguous_format))
        )
        assert torch.equal(ours, plain)


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize(("transposable", "by_sign"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize(
    ("shape", "dtype"), list(zip(SHAPES, [F32, B16, F16] * 2, strict=True)), ids=str
)
def test_select(kernels, kind, transposable, by_sign, shape, dtype):
    weight = WEIGHTS[kind](*shape).to(dtype)
    wanted = greedy_mask(
        weight.float() if by_sign else weight.float().abs(), transposable=transposable
    )
    pruned, mask = weight.clone(), torch.empty(shape, dtype=torch.bool)
    kernels.select(pruned, transposable, by_sign, mask=mask, pruned=pruned)
    assert torch.equal(mask, wanted)
    torch.testing.assert_close(
        pruned, torch.where(wanted, weight, 0), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("transposable", [False, True])
def test_a_held_weight_that_lies_by_columns_is_packed_without_a_copy(
    kernels, transposable, monkeypatch
):
    weight = torch.randn(136, 263)
    weight = torch.where(greedy_mask(weight.abs(), transposable=transposable), weight, 0)
    by_columns, sources, call = weight.T.contiguous().T, [], kernels._call
    pack = pack_both if transposable else lambda kernels, *rest: [kernels.pack(*rest)]
    wanted = pack(kernels, weight, cuda.NON_ZEROS, B16)
    monkeypatch.setattr(kernels, "_call", lambda *a: sources.append(a[1].data_ptr()) or call(*a))
    assert all(map(torch.equal, pack(kernels, by_columns, cuda.NON_ZEROS, B16), wanted))
    assert sources == [by_columns.data_ptr()]


@pytest.mark.parametrize("kind", ["gaussian", "ties", "zeros"])
@pytest.mark.parametrize(
    ("shape", "dtype"), list(zip(SHAPES, [B16, F16] * 3, strict=True)), ids=str
)
def test_the_packed_estimate_is_plain_torchs_transposed(kernels, kind, shape, dtype):
    dy, seed = WEIGHTS[kind](*shape).to(dtype), torch.randint(-(2**62), 2**62, ())
    wanted = in_blocks(estimate_rows(dy, hashed_draws(dy, seed, 11))).T.contiguous()
    assert_packed(kernels, kernels.pack_estimate(dy, seed, 11), wanted, wanted != 0)
