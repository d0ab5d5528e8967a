"""Reads a text file a piece at a time, however it was saved."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from workbench._errors import InputError

_PIECE = 1 << 16  # characters
# UTF-32 comes first, since one of its marks starts with one of UTF-16's.
_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8-sig",
}
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, or a byte that did not decode
# Tokenizers start a new token at a lone space or line break, so a cut there changes nothing.
_UP_TO_A_GAP = re.compile(r".*\w(?= \w)|.*\S(?=\n\S)", re.DOTALL)


def pieces(path: Path, encoding: str | None) -> Iterator[str]:
    """With "\\n" for each line break. A byte order mark outranks `encoding`; None is UTF-8."""
    with path.open("rb") as raw:
        start = raw.read(4)
    marked = (name for marks, name in _MARKS.items() if start.startswith(marks))
    encoding = next(marked, encoding or "utf-8")
    rest, line = "", 1
    try:
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            while more := file.read(_PIECE):
                if odd := _NOT_TEXT.search(more):
                    line += more.count("\n", 0, odd.start())
                    raise UnicodeError(f"line {line} holds the byte {ord(odd[0]) & 0xFF:#04x}")
                line += more.count("\n")
                gap = _UP_TO_A_GAP.match(more)
                cut = gap.end() if gap else len(more)
                yield rest + more[:cut]
                rest = more[cut:]
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding.removesuffix('-sig').upper()} text: {error}. Save it as "
            "UTF-8, or set data.encoding, for example to cp1252 or utf-16-le."
        ) from None
    if rest:
        yield rest
