"""Only the client's `system` and the compiler's `runtime.system` ask the operating system for anything."""

import ast
import re
from pathlib import Path

import pytest

from kernelgen.hardware.targets import TARGETS
from kernelgen.runtime import walker
from kernelgen.runtime.system.table import SystemTable
from kernelgen_client.contract import linux

ROOT = Path(__file__).parents[2]
SEAMS = {
    # The only ways from generated code to the system: a symbol, raw instructions, and the table of functions.
    "kernelgen": (
        ("runtime/system/", "lang/system.py"),
        r"lang\.system\.(external|call_machine_code)$|system\.libc\b|contract\.linux\b|(?<!^self)\._(system_)?call$",
    ),
    # Fetching needs folders, locks and sockets, and PyTorch and CUDA have libraries of their own to open.
    "client/kernelgen_client": (
        ("system.py", "contract/linux.py", "fetching/", "torch/", "cuda/"),
        r"^(mmap|fcntl|resource|signal|socket)\b|contract\.linux\b|^/(proc|sys|dev)/|^sys\.platform$|^system\._"
        r"|^ctypes\.(CDLL\(|cdll)|^os\.(sched_|O_NONBLOCK|uname|sysconf|fork|register_at_fork|memfd_create|gete?uid)",
    ),
}


def mentions(path):
    """The names that a file imports, the attributes that it reads, the functions that it calls, and its strings."""
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom():
                yield from (f"{node.module}.{alias.name}" for alias in node.names)
            case ast.Attribute(value=ast.Name() | ast.Attribute()):
                yield ast.unparse(node)
            case ast.Call(func=ast.Attribute(value=ast.Name())):
                yield f"{ast.unparse(node.func)}("
            case ast.Constant(value=str()) if " " not in node.value:
                yield node.value


@pytest.mark.parametrize("package", SEAMS)
def test_nothing_outside_the_seam_calls_the_system(package):
    seam, pattern = SEAMS[package]
    found = {
        (path.relative_to(ROOT / package).as_posix(), name)
        for path in (ROOT / package).rglob("*.py")
        for name in mentions(path)
        if re.search(pattern, name)
    }
    outside = {(file, name) for file, name in found if not file.startswith(seam)}
    assert found and outside == set()


def test_a_model_needs_five_functions_of_the_system(monkeypatch):
    """A stored model's walker is the same bytes on every system, so each port must supply what it calls."""
    calls, call = set(), SystemTable._call

    def noted(table, name, *arguments):
        calls.add((name, arguments[0]) if name == "syscall" else name)
        return call(table, name, *arguments)

    monkeypatch.setattr(SystemTable, "_call", noted)
    walker.generate(TARGETS["sse41"], "model")
    getrandom = "syscall", linux.SYSTEM_CALLS["x86_64"]["getrandom"]
    assert calls == {"aligned_alloc", "madvise", "free", "clock_gettime", getrandom}
