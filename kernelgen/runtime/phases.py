"""The driver of a call, for Python and for C: it plans, finds scratch, and runs each phase alone or shares it out."""

from collections.abc import Callable

from kernelgen.hardware.dtypes import POINTER, S32, S64
from kernelgen.lang import Function, Module, Value, atomic_load, minimum, select
from kernelgen.runtime import scratch
from kernelgen.runtime.job import Job, Phase, threads_repaid
from kernelgen.runtime.layout import KernelEntries, PlanRecord, State
from kernelgen.runtime.structs import is_null

NO_MEMORY = -1

# Writes the code that gives a phase to other threads, up to a limit. Those may keep later phases too. It gives the
# number of the first phase that has not run: its own if it declines, and the call then stays on the calling thread.
ShareOut = Callable[[Job, Phase, Value], Value]


def make_plan(kernel: KernelEntries, block: Value, plan: PlanRecord) -> Value:
    return kernel.f.call_pointer(kernel.pointer("plan"), S32, block, plan.base)


def define_execute(module: Module, name: str, perform: Function, *, export: bool = False) -> Function:
    """`status name(state, kernel, block)` plans a call, and performs it."""
    f = module.function(name, [POINTER] * 3, S32, export=export)
    plan = PlanRecord.on_stack(f)
    status = make_plan(KernelEntries(f.args[1]), f.args[2], plan)
    f.ret_if(status.ne(0), status)
    f.ret(f.call(perform, *f.args, plan.base))
    return f


def define_perform(module: Module, share_out: ShareOut, *, scratch_for_all: bool = False) -> Function:
    """`status perform(state, kernel, block, plan)` fails only before any task has run. Later shortages cost threads.

    With `scratch_for_all`, the scratch of all the other threads follows the caller's.
    """
    run_phases = _define_run_phases(module, share_out)
    f = module.function("perform", [POINTER] * 4, S32)
    state = State(f.args[0])
    kernel = KernelEntries(f.args[1])
    block = f.args[2]
    plan = PlanRecord(f.args[3])
    limit = minimum(atomic_load(state.address("threads"), S64, "monotonic"), threads_repaid(plan["work"]))
    needed = plan["shared_bytes"] + plan["thread_bytes"] * (limit if scratch_for_all else 1)
    buffer = scratch.acquire(state.system, needed)
    f.ret_if((needed > 0) & is_null(buffer), NO_MEMORY)
    memory = scratch.contents(buffer)
    for is_shared in f.branch(limit > 1):
        if is_shared:
            job = Job.on_stack(f, state=state.base, kernel=kernel.base, block=block, plan=plan.base, shared=memory)
            f.call(run_phases, job.base, limit)
        else:
            f.call_pointer(kernel.pointer("call"), None, block, memory)
    scratch.release(state.system, buffer, needed)
    f.ret(0)
    return f


def _define_run_phases(module: Module, share_out: ShareOut) -> Function:
    f = module.function("run_phases", [POINTER, S64])
    job = Job(f.args[0])
    limit = f.var(f.args[1])
    number = f.var(0)
    for _ in f.repeat(lambda: number.value < job.plan["phases"]):
        phase = job.phase(number.value, limit.value)
        for _ in f.when(phase.threads > 1):
            number.value = share_out(job, phase, limit.value)
            limit.value = select(number.value > phase.number, limit.value, 1)
        for _ in f.when(number.value.eq(phase.number)):
            for _ in f.when(phase.tasks > 0):
                job.run_alone(phase)
            number.value += 1
    return f
