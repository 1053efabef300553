"""Text for the terminal. The names in a model are its author's, and may hold anything."""

from collections.abc import Mapping, Sequence
from typing import Any


def printable(text: object) -> str:
    """Escape control characters, line ends among them."""
    return "".join(x if x.isprintable() else x.encode("unicode_escape").decode() for x in str(text))


def shapes(arrays: Mapping[str, Any]) -> str:
    return ", ".join(printable(f"{name} {list(array.shape)}") for name, array in arrays.items()) or "no inputs"


def table(rows: Sequence[Sequence[str]], alignments: str, width: int | None = None) -> str:
    """`alignments` has a `<` or a `>` for each column. Lines are cut at `width`."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(f"{cell:{side}{size}}" for cell, side, size in zip(row, alignments, widths, strict=True)).rstrip()
        for row in rows
    )
    return "\n".join(f"{line[: width - 3]}..." if width and len(line) > width else line for line in lines)
