"""The CPUs on which the pool's workers run: those of the main thread and of the present caller together.

A new thread inherits its creator's affinity, so without this one pinned caller would pin the workers for good. A
process that confines its main thread, as `taskset` does, confines the workers too.
"""

from kernelgen.hardware.dtypes import POINTER, S64
from kernelgen.lang import Function, Module, Value, Var, View, atomic_load, atomic_store
from kernelgen.runtime import system
from kernelgen.runtime.layout import APART, WORD, Pool, State

_MASK_BYTES = APART  # for 1,024 CPUs. Linux refuses it on a larger machine, and workers then keep what they inherit
_LOOK_AFTER_NS = 1_000_000


def define_follow(module: Module) -> Function:
    """`cpus follow(state)`, with the pool locked: brings its mask up to date. Gives 0 if the CPUs are not known."""
    f = module.function("follow_affinity", [POINTER], S64)
    state = State(f.args[0])
    pool, now = Pool(state.pointer("pool")), system.nanoseconds(state)
    for _ in f.when(now - pool["looked"] > _LOOK_AFTER_NS):
        callers, mains = (_mask_of(state, thread) for thread in (f.const(0), system.system_call(state, "getpid")))
        kept, cpus, has_changed = View(pool.address("mask"), S64), f.var(0), f.var(False)
        for index in f.loop(_MASK_BYTES // WORD):
            word = callers.get(index) | mains.get(index)
            cpus.value += word.apply("ctpop")
            has_changed.value |= word.ne(kept.get(index))
            kept.set(index, word)
        pool["looked"], pool["cpus"] = now, cpus.value
        for _ in f.when(has_changed.value):
            atomic_store(pool.address("mask_version"), pool["mask_version"] + 1)
    f.ret(pool["cpus"])
    return f


def adopt(state: State, pool: Pool, own_version: Var) -> None:
    """A worker takes the pool's mask if that has changed."""
    version = atomic_load(pool.address("mask_version"), S64)
    for _ in pool.f.when(version.ne(own_version.value)):
        own_version.value = version
        system.system_call(state, "sched_setaffinity", 0, _MASK_BYTES, pool.address("mask"))


def _mask_of(state: State, thread: Value) -> View:
    mask = View(state.f.stack(_MASK_BYTES), S64)
    mask.store(state.f.const(0, S64, _MASK_BYTES // WORD))
    system.system_call(state, "sched_getaffinity", thread, _MASK_BYTES, mask.pointer)
    return mask
