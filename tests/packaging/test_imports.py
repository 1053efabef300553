"""Who may import whom."""

import ast
import sys
from pathlib import Path

import pytest

from support.services import python

ROOT = Path(__file__).parents[2]
COMPILER, SERVICE, CLIENT = "kernelgen", "service/kernelgen_service", "client/kernelgen_client"


def imports(package):
    """Each file of the package, with each name that it imports, at any depth."""
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            else:
                continue
            yield from ((path.relative_to(ROOT).as_posix(), name) for name in names)


@pytest.mark.parametrize(
    ("package", "allowed"),
    [
        (COMPILER, {"kernelgen", "elftools", "llvmlite", "ml_dtypes", "numpy", "onnx", "pydantic", "pydantic_core"}),
        (
            CLIENT,
            {"kernelgen_client", "cryptography", "google", "httpx", "ml_dtypes", "numpy", "onnx", "tqdm"}
            | {"torch", "sympy"},  # PyTorch brings SymPy, in which it writes sizes
        ),
    ],
)
def test_the_compiler_and_the_client_stand_alone(package, allowed):
    allowed = allowed | sys.stdlib_module_names
    assert [(file, name) for file, name in imports(package) if name.partition(".")[0] not in allowed] == []


@pytest.mark.parametrize(
    ("module", "folder"), [("llvmlite.ir", "kernelgen/lang/"), ("llvmlite.binding", "kernelgen/backend/")]
)
def test_llvm_has_one_importer(module, folder):
    files = {file for package in (COMPILER, SERVICE) for file, name in imports(package) if name.startswith(module)}
    assert files
    assert [file for file in files if not file.startswith(folder)] == []


def test_llvm_is_loaded_only_in_workers():
    assert "llvmlite" not in python("import sys, kernelgen_service.server; print(*sys.modules)").split()
