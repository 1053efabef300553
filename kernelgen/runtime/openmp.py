"""A call on the threads of an OpenMP runtime, for programs whose other work runs there.

Those threads spin for milliseconds after a parallel region, so a second pool beside them would get half a core each.

Nothing here can fail, since by now part of the result may be written. A thread that cannot allocate scratch of its own
takes turns with the caller's.
"""

from kernelgen.hardware.dtypes import POINTER, S32, S64
from kernelgen.lang import Function, Module, Value, Var, atomic_store, ceil_div, compare_exchange, minimum, store
from kernelgen.runtime import system
from kernelgen.runtime.job import Job, Phase
from kernelgen.runtime.layout import APART, Record, Team, is_null


class Region(Record):
    """What the threads of a parallel region are given. `lock` points to a word that guards the caller's scratch."""

    fields = ("job", "first_phase", "limit", "float_mode", "lock")


def _ask(team: Team, name: str) -> Value:
    return team.f.call_pointer(team.pointer(name), S32).to(S64)


def define_on_team(module: Module) -> Function:
    """`on_team(job, first_phase, limit)`: the phases from that one on, in one parallel region."""
    member = _define_member(module)
    f = module.function("on_team", [POINTER, S64, S64])
    region, team, lock = Region(f.stack(Region.size())), Team(Job(f.args[0]).kernel.pointer("team")), f.stack(APART)
    store(lock, f.const(0))
    for field, value in zip(Region.fields, [*f.args, system.float_mode(f), lock], strict=True):
        region[field] = value
    # Always the whole team: libgomp ends the threads that a region leaves out, and starts new ones for the next.
    whole_team, no_flags = f.const(0, S32), f.const(0, S32)
    f.call_pointer(team.pointer("GOMP_parallel"), None, f.address(member), region.base, whole_team, no_flags)
    return f


def _define_member(module: Module) -> Function:
    """Each thread takes the same share of a phase at every call, and so finds its weights in its own cache."""
    f = module.function("member", [POINTER])
    region = Region(f.args[0])
    job = Job(region.pointer("job"))
    team = Team(job.kernel.pointer("team"))
    index, limit = _ask(team, "omp_get_thread_num"), minimum(_ask(team, "omp_get_num_threads"), region["limit"])
    buffer, last_threads, own_mode = f.var(system.null(f)), f.var(0), system.float_mode(f)
    system.set_float_mode(region["float_mode"])
    for number in f.loop(region["first_phase"], job.plan["phases"]):
        phase = job.phase(number, limit)
        for _ in f.when(phase.threads > 0):
            # Two phases in a row that thread 0 runs alone need no barrier between them.
            for _ in f.when((last_threads.value > 0) & (last_threads.value + phase.threads > 2)):
                f.call_pointer(team.pointer("GOMP_barrier"), None)
            last_threads.value = phase.threads
            for _ in f.when(index < phase.threads):
                _run_share(job, phase, index, buffer, region.pointer("lock"))
    system.set_float_mode(own_mode)
    system.release_scratch(job.state, buffer.value, job.plan["thread_bytes"])
    return f


def _run_share(job: Job, phase: Phase, index: Value, buffer: Var, lock: Value) -> None:
    """Thread `index`'s part of a phase. `buffer` is its scratch, which is null until it first takes part."""
    f, needed = job.f, job.plan["thread_bytes"]
    begin, end = (ceil_div(phase.tasks * share, phase.threads) for share in (index, index + 1))
    for _ in f.when((index > 0) & is_null(buffer.value)):
        buffer.value = system.thread_scratch(job.state, needed)
    for uses_callers in f.branch((needed > 0) & is_null(buffer.value)):
        if uses_callers:
            system.spin_until(job.state, lambda: compare_exchange(lock, f.const(0), 1).eq(0))
            job.run(phase, begin, end, job.callers_scratch)
            atomic_store(lock, f.const(0))
        else:
            job.run(phase, begin, end, system.contents(buffer.value))
