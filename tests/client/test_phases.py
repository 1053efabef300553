"""What holds on the pool and on OpenMP's threads alike: threads by phase, float modes, and shortages of scratch."""

import contextlib
import ctypes
import platform
import threading

import numpy as np
import pytest

from kernelgen.runtime import layout, scratch, structs
from kernelgen.runtime.job import WORK_A_THREAD
from kernelgen_client import kernel
from kernelgen_client.loading import runtime
from support import needs, probe
from support.kernels import threads

THREADS = 3
# Where fenv_t has the control register, and that register's bits for rounding toward zero and for flushing to zero.
FLOAT_CONTROL = {"x86_64": (7, 3 << 13, 1 << 15), "aarch64": (0, 3 << 22, 1 << 24)}
CONTROL_WORD, TOWARD_ZERO, FLUSH = FLOAT_CONTROL[platform.machine()]


@pytest.fixture
def openmp():
    library = needs.library("libgomp.so.1")
    before = library.omp_get_max_threads()
    library.omp_set_num_threads(THREADS + 1)  # so the team has a thread that must stay out
    yield library
    library.omp_set_num_threads(before)


@pytest.fixture(params=["pool", "openmp"])
def place(request):
    """A function that puts a kernel on those threads."""
    library = request.getfixturevalue("openmp") if request.param == "openmp" else None
    with threads(THREADS):
        yield lambda loaded: loaded.on_openmp(library) if library else loaded


def caller():
    with threads(1):
        return probe.run()[0, probe.THREAD]


def assert_threads_by_phase(expected, **options):
    """A worker of the pool joins only if it is run in time, so calls get longer until each phase has had its all."""
    most, own = np.zeros(len(expected), int), caller()
    for attempt in range(1, 200):
        phases = probe.run_phases(len(expected), tasks=12, delay=100_000 * attempt, **options)
        seen = [set(rows[:, probe.THREAD]) for rows in phases]
        assert all(ran_on == {own} for ran_on, count in zip(seen, expected, strict=True) if count == 1)
        most = np.maximum(most, [len(ran_on) for ran_on in seen])
        if (most >= expected).all():
            break
    assert most.tolist() == expected


@pytest.mark.parametrize(
    ("heavy", "expected"),
    [([0], [3, 1, 0, 1, 1, 1]), ([4], [1, 1, 0, 1, 3, 1]), ([1, 5], [1, 3, 0, 1, 1, 3]), ([3], [1, 1, 0, 1, 1, 1])],
)
def test_light_phases_stay_on_the_caller_beside_heavy_ones(heavy, expected, place):
    assert_threads_by_phase(expected, on=place(probe.load()), heavy=heavy, thread_bytes=64)


def test_a_heavy_phase_gets_threads_although_the_average_is_light(place):
    expected = [3] + [1, 0, 1, 1] * 7
    assert_threads_by_phase(expected, on=place(probe.load()), heavy=[0], work=len(expected) * (2 * WORK_A_THREAD - 1))


def test_a_phase_gets_only_the_threads_that_it_repays(place):
    expected = [2, 2, 0, 1] * 5
    assert_threads_by_phase(expected, on=place(probe.load()), work=len(expected) * (3 * WORK_A_THREAD - 1))


def test_each_phase_of_a_stored_kernel_without_a_work_entry_gets_the_threads_of_the_whole_call(place):
    manifest, image = probe.artifact()
    entries = {name: offset for name, offset in manifest["entries"].items() if name != "work"}
    older = place(kernel.load(manifest | {"entries": entries}, image, probe.runtime_artifact))
    assert_threads_by_phase([3, 3], on=older, heavy=[0])
    assert_threads_by_phase([1, 1], on=older, heavy=[0], work=2 * WORK_A_THREAD - 1)


@pytest.mark.parametrize("heavy", [(), (0,), (1, 3), (4, 5, 8), (7,)])
def test_phases_follow_each_other_whichever_are_shared(heavy, place):
    loaded = place(probe.load())
    for tasks in (1, 2, 3, 7, 64):
        rows = probe.run(10, tasks, loaded, heavy=heavy, shared_bytes=64, thread_bytes=4096, delay=3000)
        assert len(rows) == 3 * tasks + 3 * (tasks // 2) + 2


def float_environment():
    words = (ctypes.c_uint32 * 8)()
    ctypes.CDLL("libm.so.6").fegetenv(words)
    return words


@contextlib.contextmanager
def float_mode(bits):
    libm, usual, changed = ctypes.CDLL("libm.so.6"), float_environment(), float_environment()
    changed[CONTROL_WORD] |= bits
    libm.fesetenv(changed)
    try:
        yield
    finally:
        libm.fesetenv(usual)


def modes_of_all_threads(loaded):
    """The float modes in a call in which every thread took part."""
    for attempt in range(1, 200):
        rows = probe.run(on=loaded, delay=100_000 * attempt)
        if len(set(rows[:, probe.THREAD])) == THREADS:
            return set(rows[:, probe.FLOAT_MODE])
    raise AssertionError("some thread never took part")


def test_every_thread_takes_the_callers_float_mode_at_every_call(place):
    """The first call starts the threads, which would otherwise inherit the changed mode."""
    loaded = place(probe.load())
    (usual,) = modes_of_all_threads(loaded)
    for bits in (TOWARD_ZERO, 0, FLUSH, 0):
        with float_mode(bits):
            assert modes_of_all_threads(loaded) == {usual | bits}


def test_openmps_threads_get_their_own_float_mode_back(openmp):
    modes, loaded = [], probe.load().on_openmp(openmp)
    with threads(THREADS):
        modes_of_all_threads(loaded)
        with float_mode(TOWARD_ZERO):
            modes_of_all_threads(loaded)
    on_each_thread = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: modes.append(float_environment()[CONTROL_WORD]))
    openmp.GOMP_parallel(on_each_thread, None, 0, 0)
    assert [mode & TOWARD_ZERO for mode in modes] == [0] * (THREADS + 1)


@contextlib.contextmanager
def allocations(granted):
    """Refuses the runtime's allocations after the first few. Yields a list with an item for each one refused."""
    prototype = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
    allocate, tickets, refused = prototype(("aligned_alloc", ctypes.CDLL(None))), threading.Semaphore(granted), []
    scarce = prototype(lambda *request: allocate(*request) if tickets.acquire(False) else refused.append(request))
    state = runtime.load(*probe.runtime_artifact()).state
    word = ctypes.c_void_p.from_address(state + structs.WORD * layout.State.fields.index("aligned_alloc"))
    original, word.value = word.value, ctypes.cast(scarce, ctypes.c_void_p).value
    try:
        yield refused
    finally:
        word.value = original


LARGE = scratch.MOST_KEPT + 64  # no thread keeps this much, so each must allocate it at every call


@pytest.mark.parametrize("granted", [1, 2])
@pytest.mark.parametrize("heavy", [(), (4,)])
def test_every_task_runs_once_when_only_some_threads_get_scratch(granted, heavy, place):
    with allocations(granted) as refused:
        rows = probe.run(6, 30, place(probe.load()), heavy=heavy, thread_bytes=LARGE, delay=100_000)
    assert refused
    assert len(rows) == 91


def test_nothing_is_written_when_the_caller_gets_no_scratch(place):
    rows = np.zeros((64, 4), np.int64)
    with allocations(0), pytest.raises(MemoryError, match="scratch"):
        place(probe.load())(settings=probe.settings(thread_bytes=LARGE), rows=rows)
    assert not rows.any()
