"""The CPUs that the threads of Python and of C use: quotas of control groups, and affinity."""

import math
import os
import threading
from pathlib import Path

import pytest

from kernelgen.runtime.layout import MAX_THREADS
from kernelgen_client import system
from kernelgen_service.cli import main
from support import probe
from support.c_model import Library, first_output
from support.compiled import compiled
from support.graphs import Net, floats
from support.services import eventually, isolated, python  # noqa: F401

CPUS = os.sched_getaffinity(0)
needs_two = pytest.mark.skipif(len(CPUS) < 2, reason="one CPU cannot show a pin")
# Linked with --wrap, the object sees the files under $ROOT and, with $CPUS, a machine of eight CPUs.
PRETENCE = """
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
FILE *__real_fopen(const char *, const char *);
long __real_syscall(long, long, long, char *, long, long, long);
FILE *__wrap_fopen(const char *path, const char *mode) {
    char moved[8192];
    snprintf(moved, sizeof moved, "%s/%s", getenv("ROOT"), path);
    return __real_fopen(moved, mode);
}
long __wrap_syscall(long number, long a, long b, char *c, long d, long e, long f) {
    if (number == SYS_sched_getaffinity && getenv("CPUS")) return *c = -1, 8;
    return number == SYS_sched_setaffinity && getenv("CPUS") ? 0 : __real_syscall(number, a, b, c, d, e, f);
}
"""


def mount(top, point, kind="cgroup cgroup rw,cpu,cpuacct"):
    return f"36 27 0:32 {top} {point} rw,relatime shared:9 - {kind}"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": str(quota), f"{folder}/cpu.cfs_period_us": "100000"}


def v2(folder, quota):
    return {f"{folder}/cpu.max": f"{quota} 100000"}


SYS, UNIFIED = "sys/fs/cgroup", "cgroup2 cgroup2 rw"
QUOTAS = {  # the process's groups, the mounts, the other files, and the quota
    "v2 nested": ("0::/a/b", [], v2(f"{SYS}/a/b", "max") | v2(f"{SYS}/a", 150000) | v2(SYS, 400000), 1.5),
    "v2 at the top": ("0::/outside", [], v2(SYS, 200000), 2),
    "v2 elsewhere": ("0::/a:b", [mount("/", "/groups", UNIFIED)], v2("groups/a:b", 300000), 3),
    "v1": ("3:cpu,cpuacct:/x", [], v1(f"{SYS}/cpu,cpuacct", 50000), 0.5),
    "v1 in another order": ("3:cpuacct,cpu:/x", [], v1(f"{SYS}/cpu,cpuacct/x", 250000), 2.5),
    "v1 elsewhere": ("3:cpuacct,cpu:/a/b", [mount("/", "/c")], v1("c/a/b", 500000) | v1("c/a", 400000), 4),
    "v1 nested in a container": ("3:cpu:/docker/1/job", [mount("/docker/1", "/c")], v1("c/job", 200000), 2),
    "v1 at a container's top": ("3:cpu:/docker/1", [mount("/docker/1", "/c")], v1("c", 300000), 3),
    "no limit": ("3:cpu:/\n0::/", [], v1(f"{SYS}/cpu", -1) | v2(SYS, "max"), math.inf),
    "others' groups": (
        "4:cpuset:/a\n3:cpu:/docker/10\n2:cpuacct:/a\n0::/a",
        [mount("/docker/1", "/c")],
        v1("c/a", 100000) | v1("c/0", 100000),
        math.inf,
    ),
}


@pytest.fixture(params=QUOTAS)
def quota(request, tmp_path):
    groups, mounts, files, quota = QUOTAS[request.param]
    mounts = [mount("/", "/\udcff", "ext4 /dev/vda rw," + "x" * 5000), *mounts]
    for name, text in ({"proc/self/cgroup": groups, "proc/self/mountinfo": "\n".join(mounts)} | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(os.fsencode(text + "\n"))
    return quota


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpus")
    net = Net()
    compiled(net.model(net.MatMul(net.input("x", [1024, 256]), floats(256, 256))), folder / "net.kgm")
    assert main(["build", str(folder / "net.kgm"), "--prefix=net", f"-o{folder}/net.o"]) == 0
    (folder / "pretence.c").write_text(PRETENCE)
    return Library(folder, "-fPIC", "pretence.c", "-Wl,--wrap=fopen,--wrap=syscall")


def tasks():
    return set(map(int, os.listdir("/proc/self/task")))


def test_quotas_in_python(quota, tmp_path):
    assert system.cpu_quota(str(tmp_path)) == quota


def test_quotas_in_c(quota, library, tmp_path, monkeypatch):
    monkeypatch.setenv("ROOT", str(tmp_path))
    monkeypatch.setenv("CPUS", "8")
    before = tasks()
    model = library.handle("load", library.weights, None)
    workers = tasks() - before
    library.unload(model)
    assert 1 + len(workers) == math.ceil(min(quota, 8))


@needs_two
def test_a_pinned_thread_that_loads_a_model_in_c_does_not_pin_its_pool(library, tmp_path, monkeypatch):
    monkeypatch.setenv("ROOT", str(tmp_path))
    models, before = [], tasks()

    def load():
        os.sched_setaffinity(0, [min(CPUS)])
        models.append(library.handle("load", library.weights, None))

    (loader := threading.Thread(target=load)).start()
    loader.join()
    workers = tasks() - before - {loader.native_id}
    assert len(workers) == min(len(CPUS), MAX_THREADS) - 1
    eventually(lambda: all(os.sched_getaffinity(worker) == CPUS for worker in workers))
    library.unload(*models)


@needs_two
def test_a_c_program_that_confines_itself_to_one_cpu_wakes_no_worker(library, tmp_path, monkeypatch):
    def sleeps():
        """How often the worker has gone to sleep, or None while it is awake."""
        status = dict(line.split(":\t") for line in Path(f"/proc/self/task/{worker}/status").read_text().splitlines())
        return status["voluntary_ctxt_switches"] if status["State"][0] == "S" else None

    def a_call_wakes_it():
        before = eventually(sleeps)
        first_output(library, context, [floats(1024, 256)])
        return sleeps() != before

    monkeypatch.setenv("ROOT", str(tmp_path))
    others = tasks()
    model = library.handle("load", library.weights, None)
    context, worker = library.handle("open", model), min(tasks() - others)
    assert a_call_wakes_it()
    os.sched_setaffinity(0, [min(CPUS)])
    try:
        eventually(lambda: not a_call_wakes_it())  # the pool looks at most once a millisecond
    finally:
        os.sched_setaffinity(0, CPUS)
        library.close(context), library.unload(model)


PINNED = """
import os, sys, threading
from kernelgen_client import get_num_threads, set_num_threads, system
from support import probe
from support.services import eventually

system.cpu_quota = lambda: 2
both = set(sorted(os.sched_getaffinity(0))[:2])
one = {min(both)}
os.sched_setaffinity(0, both)
if sys.argv[1] == "given":
    set_num_threads(2)

def workers_are_on(cpus):
    probe.run(delay=20_000)
    return [os.sched_getaffinity(int(task)) for task in set(os.listdir("/proc/self/task")) - before] == [cpus]

def pinned_call():
    os.sched_setaffinity(0, one)
    probe.run()
    print(get_num_threads())

for in_main_thread in (False, True):
    probe.load()
    if os.fork():
        assert not os.wait()[1]
        continue
    before = {str(os.getpid())}
    if in_main_thread:
        pinned_call()
        os.sched_setaffinity(0, both)
    else:
        (caller := threading.Thread(target=pinned_call)).start()
        caller.join()
    eventually(lambda: workers_are_on(both))
    print(get_num_threads(), probe.threads_seen(2))
    os.sched_setaffinity(0, one)  # a process that confines itself takes its workers along
    if sys.argv[1] == "given":
        eventually(lambda: workers_are_on(one))
    else:
        eventually(lambda: probe.threads_seen(2, attempts=3) == 1)
    sys.stdout.flush()
    os._exit(0)
"""


@needs_two
@pytest.mark.parametrize(("count", "while_pinned"), [("default", "1"), ("given", "2")])
def test_a_pinned_first_caller_does_not_pin_the_pool(count, while_pinned):
    variables = {"PYTHONPATH": Path(probe.__file__).parents[1], "OPENBLAS_NUM_THREADS": 1, "OMP_NUM_THREADS": ""}
    assert python(PINNED, count, **variables).split() == ["2", "2", "2", while_pinned, "2", "2"]
