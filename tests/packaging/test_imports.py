"""Who may import whom."""

import ast
import functools
import graphlib
import re
import sys
from collections import Counter
from importlib.util import resolve_name
from pathlib import Path

import pytest

from support.services import python

ROOT = Path(__file__).parents[2]
COMPILER, SERVICE, CLIENT = "kernelgen", "service/kernelgen_service", "client/kernelgen_client"
CONTRACT = "kernelgen_client.contract"


def module_name(path, package):
    return ".".join(path.relative_to((ROOT / package).parent).with_suffix("").parts).removesuffix(".__init__")


@functools.cache
def imports(package):
    """Each file of the package, with each absolute name that it imports, in functions and for type checking too."""
    found = []
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                origin = resolve_name("." * node.level + (node.module or ""), module_name(path.parent, package))
                names = [f"{origin}.{alias.name}" for alias in node.names]
            else:
                continue
            found += [(path.relative_to(ROOT).as_posix(), name) for name in names]
    return found


@pytest.mark.parametrize("package", [COMPILER, SERVICE, CLIENT])
def test_no_import_cycles(package):
    needs = {module_name(path, package): set() for path in (ROOT / package).rglob("*.py")}
    for file, name in imports(package):
        imported = name if name in needs else name.rpartition(".")[0]  # a module, or a name in one
        needs[module_name(ROOT / file, package)].add(imported)
    # A value and the function that it belongs to name each other's type, though only one module imports the other.
    needs.get("kernelgen.lang.value", set()).discard("kernelgen.lang.function")
    assert any(needs.keys() & each for each in needs.values())
    graphlib.TopologicalSorter(needs).prepare()  # a CycleError lists the modules


@pytest.mark.parametrize(
    ("package", "allowed"),
    [
        (COMPILER, {"kernelgen", "llvmlite", "ml_dtypes", "numpy", "onnx", "pydantic", "pydantic_core"}),
        (
            CLIENT,
            {"kernelgen_client", "cryptography", "google", "httpx", "ml_dtypes", "numpy", "onnx", "tqdm"}
            | {"transformers", "safetensors", "tokenizers", "jinja2"}
            | {"torch", "sympy"},  # PyTorch brings SymPy, in which it writes sizes
        ),
    ],
)
def test_the_compiler_and_the_client_stand_alone(package, allowed):
    allowed = allowed | sys.stdlib_module_names
    outside = [(file, name) for file, name in imports(package) if name.partition(".")[0] not in allowed]
    assert [(file, name) for file, name in outside if not name.startswith(CONTRACT)] == []


def test_what_the_compiler_takes_from_the_client_needs_only_the_standard_library():
    names = {name.partition(".")[0] for file, name in imports(CLIENT) if file.startswith(f"{CLIENT}/contract/")}
    assert names and names <= sys.stdlib_module_names


def test_llvm_has_one_importer():
    files = {file for package in (COMPILER, SERVICE) for file, name in imports(package) if name.startswith("llvmlite")}
    assert files == {"kernelgen/backend/emit.py"}


def test_a_class_name_means_one_thing():
    paths = [path for package in (COMPILER, SERVICE, CLIENT) for path in (ROOT / package).rglob("*.py")]
    names = Counter(name for path in paths for name in re.findall(r"^class (\w+)", path.read_text(), re.MULTILINE))
    assert [name for name, count in names.items() if count > 1] == []


def test_llvm_is_loaded_only_in_workers():
    code = "import sys, kernelgen_service.server, kernelgen_service.app; print(*sys.modules)"
    assert "llvmlite" not in python(code).split()


def test_a_first_build_does_without_the_slowest_imports():
    code = """if True:
        import sys, kernelgen_service.server
        from kernelgen.building import compiler, recipe
        from kernelgen.config import graph, parse
        compiler.plan(recipe.Recipe.of(parse(graph.EXAMPLES[0]), "avx2"))
        print(sorted({"fastapi", "httpx", "ml_dtypes", "onnx"} & sys.modules.keys()))
        import onnx
        print(onnx.defs.get_schema("Relu", 17).name)
    """
    assert python(code).split() == ["[]", "Relu"]
