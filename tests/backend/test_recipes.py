"""Keys, and the bytes that they name."""

import hashlib
import json
import os
import pickle
import re
import subprocess
import sys
from dataclasses import asdict, replace

import pytest

from kernelgen.building import compiler, recipe
from kernelgen.building.recipe import Recipe
from kernelgen.config import parse
from kernelgen.config.errors import Unsupported
from kernelgen.hardware.targets import TARGETS

CONFIG = {"op": "matmul", "m": None, "n": 40, "k": 24, "post_ops": [{"op": "tanh"}, {"op": "add", "arg": "skip"}]}
RUNTIME = {"op": "runtime", "abi": 1}


def test_the_key_covers_everything_that_decides_the_bytes(monkeypatch):
    config = parse(CONFIG)
    recipes = [
        *Recipe.candidates(config, "avx2"),
        Recipe.of(config, "avx512"),
        Recipe.of(config, replace(TARGETS["avx2"], emulated=True)),
        Recipe.of(parse(CONFIG | {"k": 25}), "avx2"),
    ]
    keys = {each.key for each in recipes}
    assert len(keys) == len(recipes)
    assert Recipe.of(parse(CONFIG | {"n": 40.0, "src": "float32"}), "AVX2").key == recipes[0].key
    monkeypatch.setattr(recipe, "compiler_digest", lambda graphs: "edited")
    assert Recipe.of(config, "avx2").key not in keys


def test_a_schedule_comes_back_from_json():
    last = Recipe.candidates(parse(CONFIG), "avx2")[-1]
    assert Recipe.of(parse(CONFIG), "avx2", json.loads(json.dumps(asdict(last.schedule)))) == last


@pytest.mark.parametrize(
    ("attempt", "loc", "message"),
    [
        (lambda: Recipe.of(parse(CONFIG), "avx-512"), "target", "did you mean 'avx512'"),
        (lambda: Recipe.of(parse(CONFIG), "avx2", {"rows": 10**6}), "schedule", "not one of"),
        (lambda: compiler.render(Recipe.of(parse(CONFIG), "avx2"), "header", "a b"), "prefix", "letter"),
        (lambda: compiler.render(Recipe.of(parse(CONFIG), "avx2"), "object", "a\n"), "prefix", "letter"),
        (lambda: compiler.render(Recipe.of(parse(RUNTIME), "sse41"), "header"), "config", "no C header"),
    ],
)
def test_refusals(attempt, loc, message):
    with pytest.raises(Unsupported, match=message) as caught:
        attempt()
    assert pickle.loads(pickle.dumps(caught.value)).loc[0] == loc


def test_another_process_builds_the_same_bytes_and_needs_no_llvm_for_the_key():
    requests = [(CONFIG, "neon_i8mm"), (CONFIG, "avx512"), (RUNTIME, "neon")]
    script = f"""if True:
        import hashlib, sys
        from kernelgen.config import parse
        from kernelgen.building.recipe import Recipe
        recipes = [Recipe.of(parse(config), target) for config, target in {requests[::-1]}]
        assert all(recipe.key for recipe in recipes) and "llvmlite" not in sys.modules
        from kernelgen.building.compiler import build
        print(*(hashlib.sha256(repr(build(recipe)).encode()).hexdigest() for recipe in recipes))
    """
    environment = os.environ | {"PYTHONHASHSEED": "12345"}
    there = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    here = [compiler.build(Recipe.of(parse(config), target)) for config, target in requests]
    assert there.stdout.split()[::-1] == [hashlib.sha256(repr(b).encode()).hexdigest() for b in here], there.stderr


def test_the_manifest_is_json_and_locates_every_entry():
    built = compiler.build(Recipe.of(parse(CONFIG), "avx2"))
    assert json.loads(json.dumps(built.manifest)) == built.manifest
    assert set(built.manifest["entries"]) == {
        "supported",
        "packed_size",
        "pack",
        "plan",
        "tasks",
        "work",
        "run",
        "call",
    }
    assert max(built.manifest["entries"].values()) < built.manifest["code_size"] == len(built.image)


@pytest.mark.parametrize("config", [CONFIG, RUNTIME])
def test_arm_code_leaves_the_platform_register_alone(config):
    assembly = compiler.render(Recipe.of(parse(config), "neon"), "asm").decode()
    assert re.search(r"\bx19\b", assembly)
    assert not re.search(r"\b[wx]18\b", assembly)
