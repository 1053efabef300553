"""A call on the threads of an OpenMP runtime, for programs whose other work runs there.

Those threads spin for milliseconds after a parallel region, so a second pool beside them would get half a core each.
"""

from kernelgen.dtypes import POINTER, S32, S64
from kernelgen.lang import Function, Module, Value, atomic_store, ceil_div, minimum, select
from kernelgen.runtime import system
from kernelgen.runtime.layout import Kernel, Plan, Record, State, Team, is_null


class Job(Record):
    fields = ("state", "kernel", "block", "plan", "scratch", "threads", "float_mode", "failed")


def _ask(team: Team, name: str) -> Value:
    return team.f.call_pointer(team.pointer(name), S32).to(S64)


def define_on_team(module: Module) -> Function:
    """`failed on_team(state, kernel, block, plan, scratch, threads)`: every phase, in one parallel region."""
    member = _define_member(module)
    f = module.function("on_team", [POINTER] * 5 + [S64], S64)
    job, team = Job(f.stack(Job.size())), Team(Kernel(f.args[1]).pointer("team"))
    for field, value in zip(Job.fields, [*f.args, system.float_mode(f), f.const(0)], strict=True):
        job[field] = value
    # Always the whole team: libgomp ends the threads that a region leaves out, and starts new ones for the next.
    f.call_pointer(team.pointer("GOMP_parallel"), None, f.address(member), job.base, f.const(0, S32), f.const(0, S32))
    f.ret(job["failed"])
    return f


def _define_member(module: Module) -> Function:
    """Each thread takes the same share of a phase at every call, and so finds its weights in its own cache."""
    f = module.function("member", [POINTER])
    job = Job(f.args[0])
    state, kernel, plan = State(job.pointer("state")), Kernel(job.pointer("kernel")), Plan(job.pointer("plan"))
    team, block, shared = Team(kernel.pointer("team")), job.pointer("block"), job.pointer("scratch")
    index, threads = _ask(team, "omp_get_thread_num"), minimum(_ask(team, "omp_get_num_threads"), job["threads"])
    needed = select((index > 0) & (index < threads), plan["thread_bytes"], 0)
    buffer, own_mode = system.thread_scratch(state, needed), system.float_mode(f)
    failed = (needed > 0) & is_null(buffer)
    for _ in f.when(failed):
        atomic_store(job.address("failed"), f.const(1))
    local = select(index.eq(0), shared + plan["shared_bytes"], system.contents(buffer))
    system.set_float_mode(job["float_mode"])
    for phase in f.loop(plan["phases"]):
        for _ in f.when(phase > 0):
            f.call_pointer(team.pointer("GOMP_barrier"), None)
        for _ in f.when((index < threads) & ~failed):
            tasks = f.call_pointer(kernel.pointer("tasks"), S64, block, phase)
            begin, end = (f.value(ceil_div(tasks * share, threads)) for share in (index, index + 1))
            for _ in f.when(begin < end):
                f.call_pointer(kernel.pointer("run"), None, block, phase, begin, end, shared, local)
    system.set_float_mode(own_mode)
    system.release_scratch(state, buffer, needed)
    return f
