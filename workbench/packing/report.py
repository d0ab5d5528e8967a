"""What an export wrote."""

from dataclasses import dataclass, field
from pathlib import Path

from workbench._table import table


@dataclass(frozen=True)
class Export:
    path: Path
    size: int  # in bytes
    difference: float  # the largest, between its output and the original's


@dataclass(frozen=True, repr=False)
class ExportReport:
    """Prints as a table. `written` and `skipped` are by the name of the file or folder."""

    written: dict[str, Export]
    skipped: dict[str, str]
    dense_size: int  # the bytes of the model's tensors, with a tied one counted once
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        rows = [
            (name, f"{own.size:,}", f"{own.size / self.dense_size:.1%}", f"{own.difference:.2g}")
            for name, own in self.written.items()
        ]
        lines = [table([("export", "bytes", "of dense", "largest output difference"), *rows])]
        lines += [f"{name} is not written: {why}." for name, why in self.skipped.items()]
        return "\n".join([*lines, *self.notes])
