"""A reader and a writer of packed files, from docs/formats.md and the standard library alone."""

import itertools
import json
import math
import zlib
from pathlib import Path

WIDTHS = {"BOOL": 1, "U8": 1, "I8": 1, "I16": 2, "F16": 2, "BF16": 2}
WIDTHS |= {"I32": 4, "F32": 4, "I64": 8, "F64": 8}


def take_apart(path):
    """The manifest, and each stored tensor as {"dtype", "shape", "data"}."""
    content = Path(path).read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    tensors = json.loads(content[8:start])
    manifest = json.loads(tensors.pop("__metadata__")["packed"])
    for entry in tensors.values():
        begin, end = entry.pop("data_offsets")
        entry["data"] = content[start + begin : start + end]
    return manifest, tensors


def checksum(manifest, tensors):
    rest = {name: value for name, value in manifest.items() if name != "crc32"}
    text = json.dumps(rest, sort_keys=True, separators=(",", ":"))
    return zlib.crc32(text.encode() + b"".join(tensors[name]["data"] for name in sorted(tensors)))


def put_together(path, manifest, tensors):
    """With a true checksum, whatever else is wrong."""
    signed = {**manifest, "crc32": checksum(manifest, tensors)}
    header, data = {"__metadata__": {"packed": json.dumps(signed)}}, b""
    for name, entry in tensors.items():
        offsets = [len(data), len(data) + len(entry["data"])]
        header[name] = {"dtype": entry["dtype"], "shape": entry["shape"], "data_offsets": offsets}
        data += entry["data"]
    text = json.dumps(header).encode()
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + data)


def byte_vector(data):
    return {"dtype": "U8", "shape": [len(data)], "data": data}


def read(path):
    """The row-major bytes of each tensor of the state_dict."""
    manifest, tensors = take_apart(path)
    assert manifest["format"] == 1 and manifest["crc32"] == checksum(manifest, tensors)
    state = {}
    for key, entry in manifest.get("sparse", {}).items():
        parts = (tensors.pop(f"{key}.{part}", None) for part in ("values", "index", "signs"))
        state[key] = _unpack(entry["shape"], entry["axis"], *parts)
    state |= {key: entry["data"] for key, entry in tensors.items()}
    return state | {key: state[owner] for key, owner in manifest.get("tied", {}).items()}


def _unpack(shape, axis, values, index, signs):
    width, length = WIDTHS[values["dtype"]], shape[axis]
    kept = (values["data"][i : i + width] for i in itertools.count(0, width))
    marks, negative = _bits(index), _bits(signs) if signs else itertools.repeat(0)
    entries = {}
    for row in itertools.product(*(range(n) for i, n in enumerate(shape) if i != axis)):
        bits = list(itertools.islice(marks, 8 * math.ceil(length / 8)))
        for i in range(length):
            entry = next(kept) if bits[i] else bytes(width - 1) + bytes([0x80 * next(negative)])
            entries[(*row[:axis], i, *row[axis:])] = entry
    return b"".join(entries[place] for place in sorted(entries))


def _bits(stream):
    return (
        byte >> shift & 1 for byte in zlib.decompress(stream["data"]) for shift in range(8)[::-1]
    )
