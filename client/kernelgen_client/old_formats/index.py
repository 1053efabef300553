"""The index of a .kgm file of format 1."""

from typing import Any

from kernelgen_client.kgm.shapes import check_shape


def upgrade_index(index: dict[str, Any]) -> None:
    """Add the keys that format 1 may leave out. Raises ValueError if the index is damaged."""
    check_shape(index, {"programs": [{"variant": dict, "buffers": list}]}, "index")
    for program in index["programs"]:
        program.setdefault("checksums", [None] * len(program["buffers"]))
        program["variant"].setdefault("cases", [])
