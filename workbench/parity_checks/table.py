"""The parity table: each kind of layer against each back end."""

import re
from collections.abc import Mapping

from workbench._errors import InputError

PASSED, FAILED, NOT_RUN = "passed", "FAILED", "not run here"
Table = dict[str, dict[str, str]]  # by layer, and then by column
_BLOCK = re.compile(r"^\| Layer \|.*\n(?:\|.*\n?)*", re.MULTILINE)


def unsupported(reason: str | None) -> str:
    return f"unsupported: {reason}"


def merged(entries: list[str]) -> str:
    """A layer has passed if any of its cases ran on the back end, and none failed."""
    return next((e for e in (FAILED, PASSED) if e in entries), entries[0] if entries else NOT_RUN)


def markdown(table: Table) -> str:
    columns = list(next(iter(table.values())))
    rows = [["Layer", *columns], *([layer, *row.values()] for layer, row in table.items())]
    header, *body = ("| " + " | ".join(row) + " |\n" for row in rows)
    return header + "|---" * (1 + len(columns)) + "|\n" + "".join(body)


def parse(page: str) -> Table:
    header, _, *rows = (line.strip("| ").split(" | ") for line in _find(page)[0].splitlines())
    return {row[0]: dict(zip(header[1:], row[1:], strict=False)) for row in rows}


def updated(page: str, table: Table) -> str:
    """What could not be run here keeps the entry that the page has for it."""
    old, block = parse(page), _find(page)
    kept = {layer: {**row, **_known(row, old.get(layer, {}))} for layer, row in table.items()}
    return page[: block.start()] + markdown(kept) + page[block.end() :]


def changes(page: str, table: Table) -> list[str]:
    old, new = parse(page), parse(updated(page, table))
    return [
        f"{layer}, {column}: {was} is now {now}"
        for layer in {**old, **new}
        for column in {**old.get(layer, {}), **new.get(layer, {})}
        for was, now in [(side.get(layer, {}).get(column, "absent") for side in (old, new))]
        if was != now
    ]


def _known(row: Mapping[str, str], old: Mapping[str, str]) -> dict[str, str]:
    return {column: old[column] for column in row if row[column] == NOT_RUN and column in old}


def _find(page: str) -> re.Match[str]:
    if match := _BLOCK.search(page):
        return match
    raise InputError("the page has no parity table, which starts with '| Layer |'.")
