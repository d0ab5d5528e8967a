"""Writes docs/reference.md from the docstrings: `make reference`."""

import inspect
import itertools
import re

from tests.processes import CHECKOUT
from tests.project.public import MADE_BY_THE_LIBRARY, functions_and_classes, members, parameters

PAGE = CHECKOUT / "docs/reference.md"
OPENING = """# Reference

Every public function and class, with its arguments and an example. In a notebook, `wb.sparsify?`
shows the same text. For an introduction, read [The Python interface](library.md), and for the
terms, the [glossary](glossary.md).

The examples assume `import torch`, `from torch import nn` and `import workbench as wb`.

`make reference` writes this page from the docstrings, so make any change there."""
HEADING = re.compile(r"^([A-Z][a-z]+):\n((?:(?:    .*)?\n)+)", re.MULTILINE)


def sections(function):
    """(heading, text) in order, from a Google-style docstring. Plain prose has the heading ""."""
    docstring = inspect.cleandoc(function.__doc__ or "")
    opening, *rest = HEADING.split(f"{docstring}\n")
    found = [("", opening)]
    for heading, body, prose in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        found += [(heading, re.sub(r"(?m)^    ", "", body)), ("", prose)]
    return [(heading, text.strip()) for heading, text in found if text.strip()]


def entries(text):
    """{names: meaning}, from a section such as Args. An entry may have several names."""
    pairs = (entry.partition(":") for entry in re.split(r"\n(?=\S)", text))
    return {tuple(names.split(", ")): " ".join(meaning.split()) for names, _, meaning in pairs}


def call(name, function):
    """The signature without its annotations."""
    bare = [p.replace(annotation=p.empty) for p in parameters(function)]
    spelt = re.sub(r"<function (\S+) at \w+>", r"\1", str(inspect.Signature(bare)))
    return f"`{name}{spelt}`"


def one_line(text):
    return " ".join(text.split()).replace("|", r"\|")


def section(heading, text):
    if heading.startswith("Example"):
        return f"```pycon\n{text}\n```"
    if heading in ("Args", "Attributes"):
        rows = [f"| {'Argument' if heading == 'Args' else 'Attribute'} | Meaning |", "|---|---|"]
        for names, meaning in entries(text).items():
            rows.append(f"| {', '.join(f'`{name}`' for name in names)} | {one_line(meaning)} |")
        return "\n".join(rows)
    text = re.sub(r"docs/([\w-]+\.md)", r"[\1](\1)", text)
    return f"**{heading}:** {text}" if heading else text


def member(name, value):
    said = []
    for heading, text in sections(value):
        if heading == "Args":
            said += [f"`{'`, `'.join(names)}`: {own}" for names, own in entries(text).items()]
        elif not heading.startswith("Example"):
            said.append(section(heading, text))
    shown = call(f".{name}", value) if callable(value) else f"`.{name}`"
    return f"| {one_line(shown)} | {'<br>'.join(map(one_line, said))} |"


def entry(name, function):
    yield f"### `{name}`"
    if function.__name__ not in MADE_BY_THE_LIBRARY and parameters(function):
        yield call(function.__name__, function)
    yield from itertools.starmap(section, sections(function))
    own = members(function) if inspect.isclass(function) else {}
    if rows := [member(key, value) for key, value in own.items() if value.__doc__]:
        yield "\n".join(["| Member | Meaning |", "|---|---|", *rows])


def page():
    modules = {}
    for path, function in functions_and_classes().items():
        # `import workbench` does not load these three, so they go by their full names.
        apart = path.split(".")[1] in ("lr_schedules", "parity", "export")
        name = path if apart else path.replace("workbench", "wb", 1)
        modules.setdefault(name.rpartition(".")[0], {})[name] = function
    index, body = ["| Module | Holds |", "|---|---|"], []
    for module, own in modules.items():
        links = (f"[`{name.rpartition('.')[2]}`](#{name.replace('.', '').lower()})" for name in own)
        index.append(f"| `{module}` | {', '.join(links)} |")
        body.append(f"## In `{module}`")
        body += [part for name, function in own.items() for part in entry(name, function)]
    return "\n\n".join([OPENING, "\n".join(index), *body]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
