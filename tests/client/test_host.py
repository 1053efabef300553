"""Finding the host's targets and thread count, and mapping code."""

import ctypes
import errno
import json
import os
import platform
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from kernelgen.hardware.targets import TARGETS
from kernelgen_client import ArgumentError, KernelgenError, LoadError, host, set_num_threads
from kernelgen_client.calling import native_entry
from kernelgen_client.loading import memory, thread_count
from support import needs

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="QEMU would need an x86 Python")
RETURN_42 = {"x86_64": "b82a000000c3", "aarch64": "40058052c0035fd6"}[platform.machine()]


def test_the_client_and_the_compiler_agree_on_the_features():
    for arch, targets in host.FEATURES.items():
        assert {name: set(features) for name, features in targets.items()} == {
            name: set(target.features) for name, target in TARGETS.items() if target.arch == arch
        }


def test_no_target_is_offered_that_linux_does_not_report():
    spelling = {"sse3": "pni", "neon": "asimd", "dotprod": "asimddp"}
    flags = Path("/proc/cpuinfo").read_text().replace("_", "").split()
    assert host.host_targets()[-1] == host.base_target()
    for feature in TARGETS[host.host_targets()[0]].features:
        assert spelling.get(feature, feature.replace(".", "").replace("-", "")) in flags


@on_x86
@pytest.mark.parametrize(
    ("cpu", "targets"),
    [
        ("Nehalem", ["sse41"]),
        ("SandyBridge", ["avx", "sse41"]),
        ("Haswell", ["avx2", "avx", "sse41"]),
        ("Haswell,-xsave", ["sse41"]),
    ],
)
def test_older_cpus(cpu, targets, monkeypatch):
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)  # it would make NumPy use the real CPU's instructions
    script = (
        "import json; from kernelgen_client import LoadError, host\n"
        "try: host.require('avx512')\n"
        "except LoadError as error: print(json.dumps([host.host_targets(), host.cpu_model(), str(error)]))"
    )
    command = [needs.program("qemu-x86_64"), "-cpu", cpu, sys.executable, "-c", script]
    found, model, refusal = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert found == targets
    assert model.startswith("GenuineIntel-6-")
    assert "lacks" in refusal
    assert "avx512f" in refusal


@pytest.mark.parametrize(
    ("hwcap", "hwcap2", "targets"),
    [
        (0x8FF, 0, ["neon"]),
        (0x10119FFF, 0, ["neon_dot", "neon"]),
        (0x10119FFF, 1 << 13, ["neon_dot", "neon"]),
        (0xDFFFFFFF, 0x1F201, ["neon_i8mm", "neon_dot", "neon"]),
    ],
)
def test_arm_cpus(hwcap, hwcap2, targets, monkeypatch):
    monkeypatch.setattr(host, "architecture", lambda: "aarch64")
    monkeypatch.setattr(host, "libc", lambda: type("libc", (), {"getauxval": {16: hwcap, 26: hwcap2}.get}))
    monkeypatch.setattr(host, "_features", host._features.__wrapped__)
    assert host.host_targets() == targets


def test_amx_needs_the_permission_and_can_be_turned_off(monkeypatch):
    monkeypatch.setattr(host, "architecture", lambda: "x86_64")
    monkeypatch.setattr(host, "_features", lambda: TARGETS["amx"].features)
    monkeypatch.setattr(host, "_tiles_permitted", lambda: pytest.fail("the system was asked"))
    monkeypatch.setenv(host.AMX_SWITCH, "0")
    with pytest.raises(LoadError, match=host.AMX_SWITCH):
        host.require("amx")
    monkeypatch.delenv(host.AMX_SWITCH)
    for permitted, best in [(False, "avx512_bf16"), (True, "amx")]:
        monkeypatch.setattr(host, "_tiles_permitted", lambda permitted=permitted: permitted)
        assert host.host_targets()[0] == best


@pytest.mark.parametrize(
    ("last_leaf", "palettes", "rows", "has_amx"),
    [(0x20, 1, 16, True), (0x20, 0, 16, False), (0x20, 1, 0, False), (0x1B, 1, 16, False)],
)
def test_amx_needs_a_tile_palette(last_leaf, palettes, rows, has_amx, monkeypatch):
    leaves = {(0, 0): (last_leaf, 0, 0, 0), (0x1D, 0): (palettes, 0, 0, 0), (0x1D, 1): (0x4002000, 0x80040, rows, 0)}
    monkeypatch.setattr(host, "architecture", lambda: "x86_64")
    monkeypatch.setattr(host, "_cpuid", lambda leaf, subleaf=0: leaves.get((leaf, subleaf), (2**32 - 1,) * 4))
    monkeypatch.setattr(host, "_xcr0", lambda: 2**32 - 1)
    features = host._features.__wrapped__()
    assert ("amx-tile" in features, "avx512bf16" in features) == (has_amx, True)


def test_a_python_without_the_native_entry_is_told_so(monkeypatch):
    monkeypatch.setattr(native_entry, "_layouts_are_known", lambda: False)
    monkeypatch.setattr(sysconfig, "get_config_var", {"Py_GIL_DISABLED": 1}.get)
    with pytest.warns(RuntimeWarning, match="free-threaded Python"):
        assert not native_entry._is_usable.__wrapped__()


def test_other_systems_are_refused(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(LoadError, match=r"Linux.*darwin"):
        host.host_targets()


def test_code_is_mapped_where_pages_may_not_become_executable(monkeypatch):
    monkeypatch.setattr(memory.libc(), "mprotect", lambda *args: -1)
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as in conda's Pythons
    code = memory.Code(bytes.fromhex(RETURN_42))
    assert ctypes.CFUNCTYPE(ctypes.c_int)(code.address)() == 42
    assert any("r-xp" in line and "memfd:kernelgen" in line for line in Path("/proc/self/maps").read_text().split("\n"))

    def forbidden(*_):
        ctypes.set_errno(errno.EACCES)
        return -1

    monkeypatch.setattr(memory.libc(), "syscall", forbidden)
    with pytest.raises(LoadError, match="Permission denied"):
        memory.Code(bytes.fromhex(RETURN_42))


@pytest.mark.parametrize(
    ("ours", "openmp", "quota", "count"),
    [(" 5 ", "3", 1, 5), ("", "3,2", 1, 3), ("", "many", 100, 8), ("", "", 2.5, 3), ("", "0", 0.1, 1)],
)
def test_the_default_thread_count(ours, openmp, quota, count, monkeypatch):
    monkeypatch.setenv("KERNELGEN_NUM_THREADS", ours)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    monkeypatch.setattr(os, "sysconf", lambda name: 64)
    monkeypatch.setattr(thread_count, "cpu_quota", lambda: quota)
    monkeypatch.setattr(thread_count, "most_cpus", thread_count.most_cpus.__wrapped__)
    assert (thread_count.count_from_variables() or thread_count.usable_cpus()) == count


@pytest.mark.parametrize("count", [0, -1, 1.5, "two", None, True])
def test_bad_thread_counts(count, monkeypatch):
    with pytest.raises(ArgumentError, match="at least 1"):
        set_num_threads(count)
    monkeypatch.setenv("KERNELGEN_NUM_THREADS", str(count))
    with pytest.raises(KernelgenError, match="KERNELGEN_NUM_THREADS"):
        thread_count.count_from_variables()
