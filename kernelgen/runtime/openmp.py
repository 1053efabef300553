"""A call on the threads of an OpenMP runtime, for programs whose other work runs there.

Those threads spin for milliseconds after a parallel region, so a second pool beside them would get half a core each.

Nothing here can fail, since by now part of the result may be written. A thread that cannot allocate scratch of its own
takes turns with the caller's.
"""

from kernelgen.hardware.dtypes import POINTER, S32, S64
from kernelgen.lang import Function, Module, Value, Var, atomic_store, compare_exchange, minimum, store
from kernelgen.runtime import cores, scratch
from kernelgen.runtime.job import Job, Phase
from kernelgen.runtime.layout import APART, Team
from kernelgen.runtime.structs import Struct, is_null, null


class ParallelRegion(Struct):
    """What the threads of a parallel region are given. `lock` points to a word that guards the caller's scratch."""

    fields = ("job", "first_phase", "limit", "float_mode", "lock")


def has_team(job: Job) -> Value:
    """True if the kernel names a team, and no fork has zeroed that."""
    found = job.f.var(job.kernel.flag("team"))
    for _ in job.f.when(found.value):
        found.value = _team(job).flag("GOMP_parallel")
    return found.value


def share_out(job: Job, phase: Phase, limit: Value) -> Value:
    """Runs the rest of the call in one parallel region."""
    f = job.f
    lock = f.stack(APART)
    store(lock, f.const(0))
    region = ParallelRegion.on_stack(
        f, job=job.base, first_phase=phase.number, limit=limit, float_mode=cores.float_mode(f), lock=lock
    )
    # Always the whole team: libgomp ends the threads that a region leaves out, and starts new ones for the next.
    whole_team = f.const(0, S32)
    no_flags = f.const(0, S32)
    member = f.address(_define_member(f.module))
    f.call_pointer(_team(job).pointer("GOMP_parallel"), None, member, region.base, whole_team, no_flags)
    return job.plan["phases"]


def _team(job: Job) -> Team:
    return Team(job.kernel.pointer("team"))


def _ask(team: Team, name: str) -> Value:
    return team.f.call_pointer(team.pointer(name), S32).to(S64)


def _define_member(module: Module) -> Function:
    """`member(region)` is what each thread of the team runs."""
    f = module.function("member", [POINTER])
    region = ParallelRegion(f.args[0])
    job = Job(region.pointer("job"))
    team = _team(job)
    index = _ask(team, "omp_get_thread_num")
    limit = minimum(_ask(team, "omp_get_num_threads"), region["limit"])
    buffer = f.var(null(f))
    last_threads = f.var(0)
    own_mode = cores.float_mode(f)
    cores.set_float_mode(region["float_mode"])
    for number in f.loop(region["first_phase"], job.plan["phases"]):
        phase = job.phase(number, limit)
        for _ in f.when(phase.threads > 0):
            # Two phases in a row that thread 0 runs alone need no barrier between them.
            for _ in f.when((last_threads.value > 0) & (last_threads.value + phase.threads > 2)):
                f.call_pointer(team.pointer("GOMP_barrier"), None)
            last_threads.value = phase.threads
            for _ in f.when(index < phase.threads):
                _run_share(job, phase, index, buffer, region.pointer("lock"))
    cores.set_float_mode(own_mode)
    scratch.release(job.state.system, buffer.value, job.plan["thread_bytes"])
    return f


def _run_share(job: Job, phase: Phase, index: Value, buffer: Var, lock: Value) -> None:
    """Runs thread `index`'s part of a phase. `buffer` is its scratch, which is null until it first takes part."""
    f = job.f
    needed = job.plan["thread_bytes"]
    for _ in f.when((index > 0) & is_null(buffer.value)):
        buffer.value = scratch.acquire(job.state.system, needed)
    for uses_callers in f.branch((needed > 0) & is_null(buffer.value)):
        if uses_callers:
            cores.spin_until(job.state.system, lambda: compare_exchange(lock, f.const(0), 1).eq(0))
            job.run_share(phase, index, job.callers_scratch)
            atomic_store(lock, f.const(0))
        else:
            job.run_share(phase, index, scratch.contents(buffer.value))
