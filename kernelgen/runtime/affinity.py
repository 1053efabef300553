"""The CPUs on which the pool's workers run: those of the main thread and of the present caller together.

A new thread inherits its creator's affinity, so without this one pinned caller would pin the workers for good. A
process that confines its main thread, as `taskset` does, confines the workers too. Where the system does not name the
CPUs, workers keep what they inherit.
"""

from kernelgen.hardware.dtypes import POINTER, S64
from kernelgen.lang import Function, Module, Var, View, atomic_load, atomic_store
from kernelgen.runtime.layout import APART, PoolState, State
from kernelgen.runtime.structs import WORD
from kernelgen.runtime.system.table import CPU_SET_BYTES, SystemTable

_LOOK_AFTER_NS = 1_000_000
assert CPU_SET_BYTES <= APART  # the room that the pool's `mask` has


def define_follow(module: Module) -> Function:
    """`cpus follow(state)` brings the pool's mask up to date. Gives 0 if the CPUs are not known."""
    f = module.function("follow_affinity", [POINTER], S64)
    state = State(f.args[0])
    pool = PoolState(state.pointer("pool"))
    now = state.system.nanoseconds()
    for _ in f.when(now - atomic_load(pool.address("looked"), S64) > _LOOK_AFTER_NS):
        for _ in pool.if_unlocked():
            _keep_union(pool, state.system.own_cpus(), state.system.main_threads_cpus())
            atomic_store(pool.address("looked"), now)
    f.ret(atomic_load(pool.address("cpus"), S64))
    return f


def _keep_union(pool: PoolState, callers: View, mains: View) -> None:
    f = pool.f
    kept = View(pool.address("mask"), S64)
    cpus = f.var(0)
    has_changed = f.var(False)
    for index in f.loop(CPU_SET_BYTES // WORD):
        word = callers.get(index) | mains.get(index)
        cpus.value += word.apply("ctpop")
        has_changed.value |= word.ne(kept.get(index))
        kept.set(index, word)
    atomic_store(pool.address("cpus"), cpus.value)
    for _ in f.when(has_changed.value):
        atomic_store(pool.address("mask_version"), pool["mask_version"] + 1)


def adopt(system: SystemTable, pool: PoolState, own_version: Var) -> None:
    """Moves a worker to the pool's mask if that has changed."""
    version = atomic_load(pool.address("mask_version"), S64)
    for _ in pool.f.when(version.ne(own_version.value)):
        own_version.value = version
        system.move_to(pool.address("mask"))
