import copy
import random
import tracemalloc
import zlib
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import workbench as wb
from tests.packing import by_the_docs
from tests.packing.by_the_docs import byte_vector, put_together, take_apart
from tests.packing.models import EveryFeature, Tied, bits, mlp
from workbench.nn import SemiSparseLinear

FILE = Path("model.safetensors")
GOOD = Path(__file__).parent / "stored" / "format-1.safetensors"
INDEX = "ragged.weight.index"  # 10 rows of 21 bits, in 3 bytes each
HOSTILE = [
    *(None, True, -1, 0, 1, 2, 7, 2**31, 2**63, 2**64, 10**30, 1.0, float("nan")),
    *(
        "",
        "phase",
        "ragged.weight",
        "again.weight",
        "complex64",
        "load",
        "F32",
        "U8",
        "F4",
        "\ud800",
    ),
    *([], [0], [-1, 21], [21, 10], [2**40, 2**40], [0, 2**63], [[1]], [1] * 70, {}, {"a": {}}),
]


def refused(model, cause=None, path=FILE):
    before = bits(model), repr(model)
    with pytest.raises(wb.InputError, match=cause):
        wb.load_packed(path, model)
    assert (bits(model), repr(model)) == before


def loads(model):
    """False if the file is refused, in which case the model must be as it was."""
    before = bits(model), repr(model)
    try:
        wb.load_packed(FILE, model)
    except wb.InputError:
        assert (bits(model), repr(model)) == before
        return False
    return True


def with_bitmap(tensors, name, change):
    tensors[name] = byte_vector(zlib.compress(change(zlib.decompress(tensors[name]["data"]))))


def test_a_file_cut_anywhere_is_called_truncated():
    content, model = GOOD.read_bytes(), EveryFeature()
    for size in (*range(12), *range(12, len(content), 13), len(content) - 1):
        FILE.write_bytes(content[:size])
        refused(model, "truncated")


def test_a_file_of_another_kind():
    model = mlp()
    refused(model, "cannot load model.safetensors: No such file")
    refused(model, "not a file", Path())
    refused(model, "path must be", None)
    torch.save(model.state_dict(), FILE)
    refused(model, "not a safetensors file")
    safetensors.torch.save_file(model.state_dict(), FILE)
    refused(model, "not one from wb.save_packed")
    safetensors.torch.save_file(model.state_dict(), FILE, {"packed": "[" * 100_000})
    refused(model, "manifest is not a JSON object")


def test_an_offset_of_thousands_of_digits():
    header = b'{"a":{"data_offsets":[0,%s]}}' % (b"9" * 4300)
    FILE.write_bytes(len(header).to_bytes(8, "little") + header)
    refused(mlp(), "damaged")


def test_a_changed_value_fails_the_checksum():
    content, values = GOOD.read_bytes(), take_apart(GOOD)[1]["ragged.weight.values"]["data"]
    FILE.write_bytes(content.replace(values, values[::-1]))
    refused(EveryFeature(), "checksum")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda m, t: m.update(format=2, novelty=1), "newer format version 2.*Upgrade"),
        (lambda m, t: m.update(format="1"), "format version is '1'"),
        (lambda m, t: m["structure"].update(format=2), "format 2.*Upgrade"),
        (lambda m, t: with_bitmap(t, INDEX, lambda b: b + b"\x80"), "index goes out of range"),
        (lambda m, t: with_bitmap(t, INDEX, lambda b: b[:-1] + b"\x04"), "past the end of a row"),
        (lambda m, t: with_bitmap(t, INDEX, lambda b: b[:-1]), "not one whole bitmap of 30"),
        (lambda m, t: with_bitmap(t, INDEX, lambda b: b"\xff" + b[1:]), "marks 48 entries"),
        (lambda m, t: with_bitmap(t, "ragged.weight.signs", lambda b: b * 2), "signs goes out"),
        (lambda m, t: t.update({INDEX: byte_vector(t[INDEX]["data"] + b"\0")}), "not one whole"),
        (lambda m, t: t.update({INDEX: byte_vector(b"garbage")}), "cannot be inflated"),
        (lambda m, t: t[INDEX].update(dtype="I8"), "must be a vector of bytes"),
        (lambda m, t: t.pop(INDEX), "ragged.weight lacks its index"),
        (lambda m, t: t.update({"ragged.weight": t["flags"]}), "ragged.weight twice"),
        (lambda m, t: t["flags"].update(data=b"\0\2\0"), "neither 0 nor 1"),
        (lambda m, t: t["flags"].update(shape=[0, 2**63], data=b""), "damaged"),
        (lambda m, t: m["sparse"]["ragged.weight"].update(axis=2), "axis .* out of range"),
        (lambda m, t: m["sparse"]["ragged.weight"].update(shape=[2**40] * 2), "has shape"),
        (lambda m, t: m["tied"].update({"again.bias": "again.weight"}), "does not hold"),
        (lambda m, t: m["dtypes"].update(flags="bool"), "stored as bytes, and is not"),
    ],
)
def test_a_well_formed_file_that_lies(spoil, cause):
    manifest, tensors = take_apart(GOOD)
    put_together(FILE, manifest, tensors)
    assert loads(EveryFeature())
    spoil(manifest, tensors)
    put_together(FILE, manifest, tensors)
    refused(EveryFeature(), cause)


def test_an_index_that_inflates_without_end_is_not_inflated():
    manifest, tensors = take_apart(GOOD)
    put_together(FILE, manifest, {**tensors, INDEX: byte_vector(zlib.compress(bytes(2**24)))})
    tracemalloc.start()
    try:
        refused(EveryFeature(), "out of range")
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: mlp(hidden=8), r"0.weight has shape \(8, 16\) in the model, and \(32, 16\) in"),
        (lambda: mlp().append(nn.PReLU()), "only the model has 3.weight"),
        (lambda: mlp()[:2], "only the file has 2.bias, 2.weight"),
        (lambda: mlp()[:2].append(nn.Linear(32, 4).half()), "2.weight has dtype float16 in the"),
        (lambda: mlp()[:2].append(SemiSparseLinear(32, 4)), "would prune 2.weight further"),
    ],
)
def test_the_wrong_model(make, cause):
    model = mlp()
    wb.sparsify(model, backend="masked")
    wb.save_packed(model, FILE)
    refused(make(), f"the model does not match the file: .*{cause}")


def test_weights_that_differ_do_not_load_into_one_tied_weight():
    wb.save_packed(Tied(tie=False), FILE, allow_dense=True)
    refused(Tied(), "head.weight and embedding.weight are tied in the model, and differ")


def test_a_model_under_a_sparsifier_is_not_resized():
    model = EveryFeature()
    sparsifier = wb.sparsify(model, backend="masked")
    refused(model, r"Call finalize\(\) first", GOOD)
    assert wb.load_packed(GOOD, sparsifier.finalize()).ragged.out_features == 10


@pytest.mark.parametrize("seed", range(3))
def test_damaged_bytes_never_give_other_weights(seed):
    dice, good, model = random.Random(seed), GOOD.read_bytes(), EveryFeature()
    for _ in range(120):
        content, at = bytearray(good), dice.randrange(len(good))
        if dice.random() < 0.5:
            content[at] ^= 1 << dice.randrange(8)
        else:
            content[at : at + dice.randrange(4)] = dice.randbytes(dice.randrange(4))
        FILE.write_bytes(content)
        if loads(model):  # as when a space in the header became a tab
            assert bits(model) == bits(EveryFeature(rows=10).fill())
            model = EveryFeature()


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        if key != "data":
            yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@pytest.mark.parametrize("seed", range(3))
def test_a_hostile_header_is_refused_or_read_as_the_docs_say(seed):
    dice, model = random.Random(seed), EveryFeature()
    for _ in range(120):
        manifest, tensors = take_apart(GOOD)
        in_manifest = dice.random() < 0.7
        node, key = dice.choice([*places(manifest if in_manifest else [*tensors.values()])])
        if in_manifest and dice.random() < 0.2:
            del node[key]
        else:
            node[key] = copy.deepcopy(dice.choice(HOSTILE))
        put_together(FILE, manifest, tensors)
        if loads(model):
            assert {key: own[2] for key, own in bits(model).items()} == by_the_docs.read(FILE)
            model = EveryFeature()


@pytest.mark.parametrize("seed", range(3))
def test_a_hostile_index_is_refused_or_read_as_the_docs_say(seed):
    def disturbed(bitmap):
        content = bytearray(bitmap)
        a, b = (dice.randrange(len(content)) for _ in range(2))
        content[a], content[b] = content[b], dice.choice([content[a], dice.randrange(256)])
        return dice.choice([content, content, content[:a], content + content[a:]])

    dice, outcomes = random.Random(seed), set()
    for _ in range(40):
        (manifest, tensors), model = take_apart(GOOD), EveryFeature()
        streams = [name for name in tensors if name.endswith((".index", ".signs"))]
        with_bitmap(tensors, dice.choice(streams), disturbed)
        put_together(FILE, manifest, tensors)
        outcomes.add(loaded := loads(model))
        if loaded:
            assert {key: own[2] for key, own in bits(model).items()} == by_the_docs.read(FILE)
    assert outcomes == {True, False}
