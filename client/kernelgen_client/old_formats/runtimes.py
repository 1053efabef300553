"""The runtimes and the kernels that version 0.1 put into bundles, caches and .kgm files.

Any image runs on any runtime. A stored runtime lacks some of today's abilities, which its manifest shows: the entry
`checksum`, the `size_operations` and the field `fits_affinity`.
"""

import ctypes
from collections.abc import Mapping
from functools import cache
from typing import Any

from kernelgen_client import system
from kernelgen_client.loading.memory import Code

_RETURN_MUCH = {
    "x86_64": bytes.fromhex("b80000ff7fc3"),  # mov eax, 0x7fff0000; ret
    "aarch64": bytes.fromhex("e0ffaf52c0035fd6"),  # mov w0, 0x7fff0000; ret
}


def upgraded_layout(layout: Mapping[str, Any]) -> Mapping[str, Any]:
    """A runtime's `layout` in today's form. `presets` has words of its state that replace or add to the usual ones."""
    if "fits_affinity" in layout["records"]["State"]:
        return layout
    records = {kind: list(fields) for kind, fields in layout["records"].items()}
    additions = layout.get("added", [])  # it reads those fields only if its state's `version` counts them
    for addition in additions:
        for kind, fields in addition["records"].items():
            records.setdefault(kind, []).extend(fields)
    presets = {"version": 1 + len(additions), "sigfillset": ctypes.cast(_fill_signals(), ctypes.c_void_p).value}
    return {"size_operations": [], **layout, "records": records, "presets": presets}


@cache
def _fill_signals() -> Any:
    """Its workers would otherwise block SIGBUS, and so die when a mapped file is truncated."""
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(system.fill_without_bus_errors)


def upgraded_entries(entries: Mapping[str, int]) -> Mapping[str, int]:
    """The addresses of a kernel's entries. If it has no `work`, each phase gets as many threads as the whole call."""
    return entries if "work" in entries else {**entries, "work": _much_work().address}


@cache
def _much_work() -> Code:
    return Code(_RETURN_MUCH[system.architecture()])
