"""Picks runs by what a user types: `method=rigl,set sparsity=0.9 finished`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from workbench._errors import unknown

Facts = Mapping[str, Any]

_MOST_SHOWN = 12


def same_value(first: object, second: object) -> bool:
    """However each is spelt: 0.90 is 0.9, and null is None."""
    return _plain(first) == _plain(second)


def _plain(value: object) -> object:
    text = re.sub(r"[\s'\"]", "", str(value).lower())
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        return "null" if text == "none" else text


def matching(
    text: str, runs: Mapping[str, Facts], searched: Sequence[str]
) -> tuple[list[str], list[str]]:
    """The names of the runs that match every word, and a hint for each key or value that no run
    has. A word with no key may be any part of the `searched` facts."""
    names, hints = list(runs), []
    keys = dict.fromkeys(key for facts in runs.values() for key in facts)
    for word in _words(text):
        key, equals, listed = word.partition("=")
        values = re.findall(r"\[.*?\]|[^,]+", listed if equals else word)
        if not equals:
            texts = {n: " ".join(str(runs[n].get(k)) for k in searched).lower() for n in names}
            names = [n for n in names if any(value.lower() in texts[n] for value in values)]
        elif key not in keys:
            return [], [f"In the filter: {unknown('key', key, keys)}"]
        else:
            names = [n for n in names if any(same_value(runs[n].get(key), v) for v in values)]
            there = list(dict.fromkeys(str(facts.get(key)) for facts in runs.values()))
            shown = ", ".join(there[:_MOST_SHOWN] + ["..."] * (len(there) > _MOST_SHOWN))
            if absent := [v for v in values if not any(same_value(own, v) for own in there)]:
                hints.append(f"No run has {key}={','.join(absent)}. They have: {shown}.")
    return names, hints


def _words(text: str) -> list[str]:
    """Spaces round `=` and `,` do not count, and a comma before a key ends a word."""
    tight = re.sub(r"\s*([=,])\s*", r"\1", text)
    return re.sub(r",(?=[^\s,=]+=)", " ", tight).split()
