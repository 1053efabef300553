"""The threads of a model in a C program: the runtime's pool, which the model owns, or the caller's."""

from kernelgen.hardware.dtypes import POINTER, S64
from kernelgen.lang import Function, Module, Value, atomic_update, clamp, minimum
from kernelgen.runtime import cores, workers
from kernelgen.runtime.job import Job, Phase
from kernelgen.runtime.layout import MAX_THREADS, PoolState
from kernelgen.runtime.phases import define_execute, define_perform
from kernelgen.runtime.pool import ThreadPool
from kernelgen.runtime.structs import Struct
from kernelgen.runtime.system import process
from kernelgen.runtime.system.quota import define_quota
from kernelgen.standalone.records import ContextHandle, LoadOptions, ModelHandle


class _SharedPhase(Struct):
    """One phase, as the caller's threads get it."""

    fields = ("job", *Phase._fields, "float_mode")


def start(model: ModelHandle, options: LoadOptions) -> None:
    """Fills the model's state, and picks its `execute`."""
    f = model.f
    state = model.state
    pool = ThreadPool(f.module)
    process.fill_table(state.system)
    state["pool"] = model.tail
    state["threads"] = minimum(options["threads"], MAX_THREADS)
    cpus = f.call(pool.follow_affinity, state.base)
    for _ in f.when(options["threads"].eq(0)):
        state["threads"] = clamp(cpus, 1, f.call(define_quota(f.module, MAX_THREADS)))
        state["fits_affinity"] = 1
    model["parallel"] = options["parallel"]
    model["callers_pool"] = options["pool"]
    model["process"] = process.process_id(f)
    for is_callers in f.branch(options.flag("parallel")):
        if is_callers:
            perform = define_perform(f.module, _share_with_callers, scratch_for_all=True)
        else:
            perform = define_perform(f.module, pool.share_out)
            _start_workers(model, pool)
        model["execute"] = f.address(define_execute(f.module, "execute", perform))


def _start_workers(model: ModelHandle, pool: ThreadPool) -> None:
    """All start now, since a worker keeps the state that it started with, and a context's would not last."""
    seats = PoolState(model.tail)
    for leave_if in model.f.repeat(lambda: seats["workers"] + 1 < model["threads"]):
        leave_if(~pool.add_worker(model.state))
    model["threads"] = seats["workers"] + 1


def stop(model: ModelHandle) -> None:
    """Ends the workers. A child of `fork` has none to wait for."""
    f = model.f
    pool = PoolState(model.tail)
    first = pool.lane(0)
    count = pool["workers"] + 1
    for index in f.loop(1, count):
        atomic_update("xchg", first.seat(index).address("range"), f.const(workers.DISMISSED))
    workers.wake(model.state.system, pool, count)
    for index in f.loop(1, count):
        for _ in f.when(model["process"].eq(process.process_id(f))):
            process.join(first.seat(index)["thread"])
        for lane in pool.used_lanes():
            process.free(lane.seat(index).pointer("scratch"))


def _share_with_callers(job: Job, phase: Phase, limit: Value) -> Value:
    """Gives one phase to the caller's `parallel`."""
    f = job.f
    model = ContextHandle(job.state.base).model
    shared = _SharedPhase.on_stack(f, job=job.base, float_mode=cores.float_mode(f), **phase._asdict())
    task = f.address(_define_task(f.module))
    f.call_pointer(model.pointer("parallel"), None, model.pointer("callers_pool"), phase.threads, task, shared.base)
    return phase.number + 1


def _define_task(module: Module) -> Function:
    """`task(shared_phase, index)`. Scratch goes by the index, so any thread may run any task, at once or in turn."""
    f = module.function("task", [POINTER, S64])
    shared = _SharedPhase(f.args[0])
    index = f.args[1]
    job = Job(shared.pointer("job"))
    phase = Phase(*(shared[field] for field in Phase._fields))
    own_mode = cores.float_mode(f)
    cores.set_float_mode(shared["float_mode"])
    job.run_share(phase, index, job.callers_scratch + index * job.plan["thread_bytes"])
    cores.set_float_mode(own_mode)
    return f
