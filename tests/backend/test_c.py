"""Objects and headers, as a C or C++ program uses them."""

import ctypes
import json
import subprocess
from pathlib import Path

import pytest

from kernelgen.building import compiler
from kernelgen.building.recipe import Recipe
from kernelgen.config import parse
from kernelgen.hardware.targets import TARGETS
from kernelgen.runtime.system import cpus
from kernelgen_client import host, system
from kernelgen_service.cli import main
from support import needs
from support.c_model import STRICT
from support.machines import BEST, CPU_TARGETS, HOST

EXAMPLE = Path(__file__).parents[2] / "examples" / "c"


def write(folder, config, target, prefix):
    recipe = Recipe.of(parse(config), target)
    for suffix, form in {"o": "object", "h": "header"}.items():
        (folder / f"{prefix}.{suffix}").write_bytes(compiler.render(recipe, form, prefix))
    return recipe


def run(*command, folder):
    done = subprocess.run([needs.program(str(command[0])), *command[1:]], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("target", [BEST, "neon"])
def test_the_example(target, tmp_path):
    write(tmp_path, json.loads((EXAMPLE / "layer.json").read_text()), target, "layer")
    arch, foreign = TARGETS[target].arch, target not in HOST
    flags = ["-O2", "-fopenmp", "-I.", *STRICT, *["-static"] * foreign]
    run(f"{arch}-linux-gnu-gcc", *flags, EXAMPLE / "main.c", "layer.o", "-o", "layer", folder=tmp_path)
    output = run(*[f"qemu-{arch}"] * foreign, tmp_path / "layer", folder=tmp_path)
    assert output == "0 errors; the threaded result is identical\n"


@pytest.mark.parametrize(("program", "standard"), [("gcc", "c11"), ("gcc", "gnu11"), ("g++", "c++11")])
def test_awkward_names_and_many_kernels_in_one_program(program, standard, tmp_path):
    names = [
        "int",
        "class",
        "errno",
        "linux",
        "NULL",
        "m",
        "packed",
        "bias",
        "strides_src",
        "arg_int",
        "_Bool",
        "x_KEY",
    ]
    post_ops = [{"op": "add", "arg": name, "strided": True} for name in names]
    configs = {
        "x": {"op": "matmul", "batch": None, "m": None, "n": 1, "k": 1, "src": {"strided": True}, "post_ops": post_ops},
        "X": {"op": "brgemm", "m": 1, "n": 1, "k": 1, "addressing": "address", "virtual_padding": True},
        "kernelgen": {"op": "matmul", "m": 1, "n": 1, "k": 1, "src": "bf16", "weights": "f8_e5m2", "dst": "s8"},
    }
    lines = [f"#include <{name}.h>" for name in ("assert", "errno", "stddef")]
    for prefix, config in configs.items():
        signature = write(tmp_path, config, BEST, prefix).config.signature()
        places = {f"arg_{name}" if name in names else name: slot for name, slot in signature.slots.items()}
        places |= signature.sizes | {"packed": signature.packed_slot}
        lines += [f'#include "{prefix}.h"'] * 2
        lines += [f'static_assert(offsetof({prefix}_args, {n}) == 8 * {slot}, "");' for n, slot in places.items()]
    lines += ["int main(void) { return !(x_supported() && X_supported() && kernelgen_supported()); }", ""]
    (tmp_path / "main.c").write_text("\n".join(lines))
    objects = [f"{prefix}.o" for prefix in configs]
    run(program, f"-std={standard}", *STRICT, "main.c", *objects, "-o", "main", folder=tmp_path)
    run(tmp_path / "main", folder=tmp_path)
    run(program, "-shared", "-nostdlib", "-Wl,-z,defs,--fatal-warnings", *objects, "-o", "all.so", folder=tmp_path)


CPUS = {
    "x86_64": {
        "Conroe": [],
        "Penryn": ["sse41"],
        "SandyBridge": ["sse41", "avx"],
        "Haswell": ["sse41", "avx", "avx2"],
        "Haswell,-xsave": ["sse41"],
    },
    "aarch64": {"cortex-a53": ["neon"], "neoverse-n1": ["neon", "neon_dot"], "max": ["neon", "neon_dot", "neon_i8mm"]},
}


@pytest.mark.parametrize("arch", CPUS)
def test_a_kernel_knows_which_cpus_can_run_it(arch, tmp_path):
    targets = [name for name in CPU_TARGETS if TARGETS[name].arch == arch]
    for target in targets:
        write(tmp_path, {"op": "matmul", "m": 1, "n": 1, "k": 1}, target, target)
    includes = "".join(f'#include "{target}.h"\n' for target in targets)
    tests = "".join(f"if ({target}_supported()) puts({target}_TARGET);" for target in targets)
    (tmp_path / "main.c").write_text(f"#include <stdio.h>\n{includes}int main(void) {{ {tests} }}\n")
    run(f"{arch}-linux-gnu-gcc", "-static", "main.c", *(f"{t}.o" for t in targets), "-o", "main", folder=tmp_path)
    for cpu, expected in CPUS[arch].items():
        assert run(f"qemu-{arch}", "-cpu", cpu, "main", folder=tmp_path).split() == expected
    if TARGETS[BEST].arch == arch:
        assert set(run(tmp_path / "main", folder=tmp_path).split()) - {"amx"} == set(HOST) - {"amx"}


@pytest.mark.parametrize(
    ("arch", "targets"),
    [("x86_64", "sse41,avx2"), pytest.param("aarch64", "neon_dot,neon", marks=pytest.mark.thorough)],
)
def test_a_kernel_for_several_targets_picks_the_best(arch, targets, tmp_path):
    files = [f"--output={tmp_path}/layer.{suffix}" for suffix in "oh"]
    assert main(["build", str(EXAMPLE / "layer.json"), "--target", targets, "--prefix", "layer", *files]) == 0
    name = (
        '#include <stdio.h>\n#include "layer.h"\nint main(void) { puts(layer_target() ? layer_target() : "none"); }\n'
    )
    (tmp_path / "name.c").write_text(name)
    for source in (EXAMPLE / "main.c", tmp_path / "name.c"):
        flags = ["-O2", "-fopenmp", "-I.", "-static", *STRICT]
        run(f"{arch}-linux-gnu-gcc", *flags, source, "layer.o", "-o", source.stem, folder=tmp_path)
    for cpu, runs in CPUS[arch].items():
        best = next((name for name in reversed(runs) if name in targets.split(",")), "none")
        assert run(f"qemu-{arch}", "-cpu", cpu, "name", folder=tmp_path) == f"{best}\n"
        if runs and cpu != "SandyBridge":  # which picks as an older one does, and is slow to emulate
            assert run(f"qemu-{arch}", "-cpu", cpu, "main", folder=tmp_path).startswith("0 errors; the threaded")


PALETTE = {(0, 0, 0): 0x20, (0x1D, 0, 0): 1, (0x1D, 1, 1): 8 << 16 | 64, (0x1D, 1, 2): 16, (0x1023, 18): 0}
OBSTACLES = {
    "no leaf": {(0, 0, 0): 0x1B},
    "no palette": {(0x1D, 0, 0): 0},
    "few tiles": {(0x1D, 1, 1): 4 << 16 | 64},
    "short rows": {(0x1D, 1, 1): 8 << 16 | 32},
    "few rows": {(0x1D, 1, 2): 8},
    "no permission": {(0x1023, 18): -28},
}


@pytest.mark.skipif(TARGETS[BEST].arch != "x86_64", reason="AMX is x86's")
@pytest.mark.parametrize("obstacle", [None, *OBSTACLES])
def test_amx_needs_its_palette_and_permission_in_c_and_in_python(obstacle, tmp_path, monkeypatch):
    """CPUID, XCR0 and the system call are answered from a table. Whatever it lacks has all bits set."""
    answers = PALETTE | OBSTACLES.get(obstacle, {})
    monkeypatch.setattr(cpus, "call_machine_code", lambda f, _, __, to, *x: f.const(answers.get(x, -1), to))
    options = ["--target", "avx512_bf16,amx", f"--output={tmp_path}/k.o"]
    assert main(["build", '{"op": "matmul", "m": 1, "n": 1, "k": 1}', *options]) == 0
    run("gcc", "-shared", "k.o", "-o", "k.so", folder=tmp_path)
    picked = ctypes.CFUNCTYPE(ctypes.c_char_p)(("kernel_target", ctypes.CDLL(tmp_path / "k.so")))()
    assert picked == (b"avx512_bf16" if obstacle else b"amx")

    monkeypatch.setattr(host, "_read", lambda register: answers.get(register[1], -1))
    monkeypatch.setattr(host, "_has", host._has.__wrapped__)
    monkeypatch.setattr(system, "request_tiles", lambda: answers[0x1023, 18] == 0)
    monkeypatch.delenv(host.AMX_SWITCH, raising=False)
    assert host.host_targets()[0] == picked.decode()
