"""The stored figures: for each part, its rows and what they were measured on."""

import json
from pathlib import Path
from typing import Any, TypedDict

Row = dict[str, Any]  # a table's row, by column: numbers and text
OURS = "kernelgen"
WRONG = "wrong"
UNPADDED = " unpadded"  # after the name of a peer that gets each text of a batch alone


class Measurement(TypedDict):
    date: str
    cpu: str
    target: str
    versions: dict[str, str | None]  # None for a peer that is not installed
    rows: list[Row]


Record = dict[str, Measurement]


class Unavailable(Exception):
    """This machine lacks something that a part needs."""


def load(path: Path) -> Record:
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def save(record: Record, path: Path) -> None:
    path.write_text(_dumps(record) + "\n", "utf-8")


def _dumps(value: Any, indent: str = "") -> str:
    """Write JSON with a row to a line and four digits to a figure, so that a diff is readable."""
    inner = indent + " "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + _dumps(item, inner) for item in value) + f"\n{indent}]"
    if isinstance(value, float):
        return repr(float(f"{value:.4g}"))
    if not isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    fields = [f"{_dumps(name)}: {_dumps(item, inner)}" for name, item in value.items()]
    if any(isinstance(item, dict | list) for item in value.values()):
        return "{\n" + ",\n".join(inner + field for field in fields) + f"\n{indent}}}"
    return "{" + ", ".join(fields) + "}"
