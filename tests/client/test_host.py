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
from kernelgen_client import ArgumentError, KernelgenError, LoadError, host, set_num_threads, system
from kernelgen_client.calling import native_entry
from kernelgen_client.loading import memory, thread_count
from support import needs

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="QEMU would need an x86 Python")
RETURN_42 = {"x86_64": "b82a000000c3", "aarch64": "40058052c0035fd6"}[platform.machine()]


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
    ("isar0", "isar1", "targets"),
    [
        (0x11120, 0, ["neon"]),
        (0x0000100010211120, 0x100001, ["neon_dot", "neon"]),
        (0x0000100010211120, 1 << 52, ["neon_dot", "neon"]),  # i8mm without bf16
        (0x1011111110212120, 0x0011100001211032, ["neon_i8mm", "neon_dot", "neon"]),
    ],
)
def test_arm_cpus(isar0, isar1, targets, monkeypatch):
    monkeypatch.setattr(system, "architecture", lambda: "aarch64")
    monkeypatch.setattr(host, "_read", lambda register: {"isar0": isar0, "isar1": isar1}[register[0]])
    monkeypatch.setattr(host, "_has", host._has.__wrapped__)
    assert host.host_targets() == targets


def test_arms_registers_are_not_read_where_linux_does_not_emulate_that(monkeypatch):
    monkeypatch.setattr(system, "architecture", lambda: "aarch64")
    monkeypatch.setattr(system._libc(), "getauxval", lambda kind: 0x7FF)
    monkeypatch.setattr(host, "_mapped", lambda reader: pytest.fail("that would be an illegal instruction"))
    monkeypatch.setattr(host, "_read", host._read.__wrapped__)
    monkeypatch.setattr(host, "_has", host._has.__wrapped__)
    assert host.host_targets() == ["neon"]


def test_amx_can_be_turned_off(monkeypatch):
    monkeypatch.setattr(system, "architecture", lambda: "x86_64")
    monkeypatch.setattr(host, "_has", lambda feature: True)
    monkeypatch.setattr(system, "request_tiles", lambda: pytest.fail("the system was asked"))
    monkeypatch.setenv(host.AMX_SWITCH, "0")
    with pytest.raises(LoadError, match=host.AMX_SWITCH):
        host.require("amx")


def test_a_python_without_the_native_entry_is_told_so(monkeypatch):
    monkeypatch.setattr(native_entry, "_layouts_are_known", lambda: False)
    monkeypatch.setattr(sysconfig, "get_config_var", {"Py_GIL_DISABLED": 1}.get)
    with pytest.warns(RuntimeWarning, match="free-threaded Python"):
        assert not native_entry.is_usable.__wrapped__()


def test_other_systems_are_refused(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(LoadError, match=r"Linux.*darwin"):
        host.host_targets()


def test_code_is_mapped_where_pages_may_not_become_executable(monkeypatch):
    monkeypatch.setattr(system._libc(), "mprotect", lambda *args: -1)
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as in conda's Pythons
    code = memory.Code(bytes.fromhex(RETURN_42))
    assert ctypes.CFUNCTYPE(ctypes.c_int)(code.address)() == 42
    assert any("r-xp" in line and "memfd:kernelgen" in line for line in Path("/proc/self/maps").read_text().split("\n"))

    def forbidden(*_):
        ctypes.set_errno(errno.EACCES)
        return -1

    monkeypatch.setattr(system._libc(), "syscall", forbidden)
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
    monkeypatch.setattr(system, "cpu_quota", lambda: quota)
    monkeypatch.setattr(thread_count, "most_cpus", thread_count.most_cpus.__wrapped__)
    assert (thread_count.count_from_variables() or thread_count.usable_cpus()) == count


@pytest.mark.parametrize("count", [0, -1, 1.5, "two", None, True])
def test_bad_thread_counts(count, monkeypatch):
    with pytest.raises(ArgumentError, match="at least 1"):
        set_num_threads(count)
    monkeypatch.setenv("KERNELGEN_NUM_THREADS", str(count))
    with pytest.raises(KernelgenError, match="KERNELGEN_NUM_THREADS"):
        thread_count.count_from_variables()
