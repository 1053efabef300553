"""The thread pool, driven with a kernel that records what happens to it."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from random import Random

import numpy as np
import pytest

from kernelgen.runtime import layout, workers
from kernelgen_client import ArgumentError
from support import needs, probe
from support.kernels import threads


def python(script):
    prelude = "import os, time\nfrom kernelgen_client import set_num_threads\nfrom support import probe\n"
    environment = os.environ | {"PYTHONPATH": str(Path(probe.__file__).parents[1]), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", prelude + textwrap.dedent(script)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("count", [1, 2, 3, 8, 40])
def test_every_task_runs_once_and_phases_follow_each_other(count):
    random = Random(count)
    with threads(count):
        for _ in range(300):
            probe.run(
                phases=random.choice([0, 1, 1, 2, 9]),
                tasks=random.choice([1, 2, 3, 7, 64, 100]),
                shared_bytes=random.choice([0, 64, 1 << 20]),
                thread_bytes=random.choice([0, 64, 4096, 1 << 19]),
                delay=random.choice([0, 0, 1000]),
            )


def test_large_calls_use_the_threads_and_no_more():
    with threads(3):
        assert probe.threads_seen(3) == 3
    with threads(2):
        assert probe.threads_seen(3, attempts=10) <= 2


@pytest.mark.parametrize("options", [{"work": 1000}, {"work": 100_000, "phases": 100}, {"tasks": 1}])
def test_small_phases_stay_on_the_calling_thread(options):
    with threads(1):
        own = probe.run()[0, probe.THREAD]
    with threads(4):
        assert set(probe.run(delay=10_000, **options)[:, probe.THREAD]) == {own}


@pytest.mark.parametrize("tasks", [workers.MAX_UNITS, workers.MAX_UNITS + 1, 10**12 + 1])
def test_more_tasks_than_a_range_can_count(tasks):
    with threads(3):
        rows = probe.load()(settings=probe.settings(tasks=tasks), rows=np.zeros((1, 4), np.int64))
    assert rows[0, probe.RUNS] == tasks


@pytest.mark.parametrize(("count", "callers"), [(3, 4), (6, 3), (16, layout.LANES + 2)])
def test_callers_share_the_pool(count, callers):
    with threads(count), ThreadPoolExecutor(callers) as pool:
        sizes = pool.map(lambda i: len(probe.run(5, 1 + i % 40, thread_bytes=64 * (i % 50), delay=200)), range(700))
        assert min(sizes) == 3


def _held_call():
    """Starts a call that keeps its caller and one worker in a task each, until the returned function ends it."""
    settings, rows = probe.settings(tasks=2, delay=2**62), np.zeros((2, 4), np.int64)
    caller = threading.Thread(target=probe.load(), kwargs={"settings": settings, "rows": rows})
    caller.start()
    while caller.is_alive() and not rows[:, probe.THREAD].any():
        time.sleep(0.001)

    def end():
        settings[probe.DELAY] = 0
        caller.join()
        assert rows[:, probe.RUNS].tolist() == [1, 1]

    return end


def test_a_call_gets_the_workers_that_another_leaves_idle():
    with threads(5), ExitStack() as held:
        held.callback(_held_call())
        assert probe.threads_seen(2, attempts=40, tasks=8, thread_bytes=64) > 1


def test_a_call_runs_alone_when_all_lanes_are_taken_and_gets_workers_afterwards():
    with threads(2):
        with ExitStack() as held:
            for _ in range(layout.LANES):
                held.callback(_held_call())
            assert len(set(probe.run(phases=5, tasks=8)[:, probe.THREAD])) == 1
        assert probe.threads_seen(2) == 2


def test_a_long_call_lets_other_python_threads_run():
    rows, seen = np.zeros((64, 4), np.int64), set()
    call = probe.load().bind(settings=probe.settings(delay=3_000_000), rows=rows)
    with threads(1):
        caller = threading.Thread(target=call)
        caller.start()
        while caller.is_alive():
            seen.add(int(rows[:, probe.RUNS].sum()))
    assert seen - {0, 64}


def test_a_plan_that_refuses_names_the_argument():
    rows = np.zeros((64, 4), np.int64)
    with pytest.raises(ArgumentError, match=r"^rows: .* out of range"):
        probe.load()(settings=probe.settings(status=2), rows=rows)
    assert not rows.any()


def test_scratch_that_cannot_be_had_is_a_memory_error():
    with pytest.raises(MemoryError, match="scratch"):
        probe.run(shared_bytes=1 << 60)
    probe.run(shared_bytes=64)


def _virtual_bytes():
    return int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGESIZE")


def test_large_scratch_is_given_back():
    with threads(3):
        probe.run()
        before = _virtual_bytes()
        probe.run(shared_bytes=1 << 28, thread_bytes=1 << 28)
    assert _virtual_bytes() - before < 1 << 27


def test_idle_workers_sleep_take_no_signals_and_let_the_process_end():
    output = python("""
        before = set(os.listdir("/proc/self/task"))
        set_num_threads(4)
        probe.run()
        def status(task):
            return dict(line.split(":\\t") for line in open(f"/proc/self/task/{task}/status") if ":\\t" in line)
        workers = set(os.listdir("/proc/self/task")) - before
        while any(status(task)["State"][0] != "S" for task in workers):
            time.sleep(0.01)
        time.sleep(0.01)
        short = len(set(probe.run(work=50_000, delay=100_000)[:, probe.THREAD]))
        print(*(status(task)["SigBlk"] for task in workers), short, probe.threads_seen(2) > 1)
    """)
    *masks, threads_of_a_lone_short_call, woke_again = output.split()
    assert len(masks) == 3
    assert all(int(mask, 16) >> number - 1 & 1 for mask in masks for number in (signal.SIGINT, signal.SIGTERM))
    assert not any(int(mask, 16) >> number - 1 & 1 for mask in masks for number in (signal.SIGBUS, signal.SIGSEGV))
    assert (threads_of_a_lone_short_call, woke_again) == ("1", "True")


def test_a_fork_during_a_call_gets_a_pool_of_its_own_and_exit_does_not_wait():
    output = python("""
        import threading
        set_num_threads(3)
        probe.run()
        def keep_busy():
            while True:
                probe.run(thread_bytes=4096, delay=20_000)
        for _ in range(2):
            threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range(5):
            time.sleep(0.01)
            if not (child := os.fork()):
                os._exit(probe.threads_seen(2, thread_bytes=8192) > 1)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """)
    assert output.split() == ["1"] * 5


def test_calls_go_on_when_no_thread_can_be_started():
    output = python("""
        import resource
        set_num_threads(1)
        probe.run()
        size = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGESIZE")
        resource.setrlimit(resource.RLIMIT_AS, (size + (1 << 20),) * 2)  # too little for a thread's stack
        set_num_threads(4)
        print(len(set(probe.run(phases=5, delay=100_000)[:, probe.THREAD])))
    """)
    assert output.split() == ["1"]


@pytest.mark.parametrize(("target", "arch"), [("neon", "aarch64"), ("sse41", "x86_64")])
def test_the_pool_of_each_architecture_under_qemu(target, arch, tmp_path):
    (tmp_path / "runtime.o").write_bytes(probe.runtime_object(target))
    own = {"threads": "4", "pool": "(intptr_t)pool", "scratch_key": "key"}
    own |= dict.fromkeys([*layout.PYTHON, "fits_affinity"], "0")
    state = ",".join(own.get(field, f"(intptr_t){field}") for field in layout.State.fields)
    kernel = ",".join("0" if field == "team" else f"(intptr_t)probe_{field}" for field in layout.KernelEntries.fields)
    defines = [f"-DSTATE={state}", f"-DKERNEL={kernel}", f"-DPOOL_BYTES={layout.POOL_BYTES}"]
    sources = [Path(__file__).with_name("pool_main.c"), tmp_path / "runtime.o", f"-I{probe.SOURCE.parent}", "-lm"]
    compiler = needs.program(f"{arch}-linux-gnu-gcc")
    subprocess.run([compiler, "-O1", "-static", "-pthread", *defines, *sources, "-o", tmp_path / "pool"], check=True)
    done = subprocess.run([needs.program(f"qemu-{arch}"), tmp_path / "pool"], capture_output=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, b"ok\n"), done.stderr


def test_the_workers_of_a_released_runtime_can_take_a_bus_error():
    output = python("""
        from kernelgen_client import kernel
        before = set(os.listdir("/proc/self/task"))
        set_num_threads(2)
        probe.threads_seen(2, on=kernel.load(*probe.artifact(), probe.released_runtime))
        (worker,) = set(os.listdir("/proc/self/task")) - before
        print(open(f"/proc/self/task/{worker}/status").read().partition("SigBlk:")[2].split()[0])
    """)
    assert [int(output, 16) >> number - 1 & 1 for number in (signal.SIGINT, signal.SIGBUS)] == [1, 0]
