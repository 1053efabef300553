"""The caller's side of the pool: plan a call, choose its threads, find its scratch and run its phases."""

from kernelgen.hardware.dtypes import POINTER, S32, S64
from kernelgen.lang import (
    Function,
    Module,
    Value,
    atomic_load,
    atomic_store,
    atomic_update,
    ceil_div,
    compare_exchange,
    load,
    maximum,
    minimum,
    select,
    store,
)
from kernelgen.runtime import affinity, openmp, system, workers
from kernelgen.runtime.job import WORK_A_THREAD, Job
from kernelgen.runtime.layout import Kernel, Plan, Pool, State, Team, is_null

NO_MEMORY = -1
_SIG_SETMASK, _SIGSET_BYTES = 2, 128


def define_execute(module: Module, name: str, *, export: bool = True) -> tuple[Function, Function]:
    """`status name(state, kernel, block)`, and its second half: `status perform(state, kernel, block, plan)`."""
    perform = _define_perform(module)
    f = module.function(name, [POINTER] * 3, S32, export=export)
    plan = Plan(f.stack(Plan.size()))
    status = make_plan(Kernel(f.args[1]), f.args[2], plan)
    for _ in f.when(status.ne(0)):
        f.ret(status)
    f.ret(f.call(perform, *f.args, plan.base))
    return f, perform


def make_plan(kernel: Kernel, block: Value, plan: Plan) -> Value:
    return kernel.f.call_pointer(kernel.pointer("plan"), S32, block, plan.base)


def _define_perform(module: Module) -> Function:
    """A call fails only here, before any task has run. Later shortages cost threads, but never the call."""
    phase_by_phase = _define_phase_by_phase(module)
    f = module.function("perform", [POINTER] * 4, S32)
    state, kernel, block, plan = State(f.args[0]), Kernel(f.args[1]), f.args[2], Plan(f.args[3])
    needed = plan["shared_bytes"] + plan["thread_bytes"]
    scratch = system.thread_scratch(state, needed)
    for _ in f.when((needed > 0) & is_null(scratch)):
        f.ret(NO_MEMORY)
    memory, alone = system.contents(scratch), f.var(True)
    limit = atomic_load(state.address("threads"), S64, "monotonic")
    for _ in f.when((limit > 1) & (plan["work"] >= 2 * WORK_A_THREAD)):
        phase_work = select(plan["phases"] > 1, state.read_added(kernel, "work", POINTER), system.null(f))
        average = plan["work"] // maximum(plan["phases"], 1)
        for _ in f.when(~is_null(phase_work) | (average >= 2 * WORK_A_THREAD)):
            job = Job(f.stack(Job.size()))
            for field, value in zip(Job.fields, [*f.args, memory, phase_work, average], strict=True):
                job[field] = value
            f.call(phase_by_phase, job.base, limit)
            alone.value = False
    for _ in f.when(alone.value):
        f.call_pointer(kernel.pointer("call"), None, block, memory)
    system.release_scratch(state, scratch, needed)
    f.ret(0)
    return f


def _define_phase_by_phase(module: Module) -> Function:
    """`phase_by_phase(job, limit)`: runs phases alone until one repays more threads, and hands the rest to those."""
    on_pool, on_team = _define_on_pool(module), openmp.define_on_team(module)
    follow_affinity = affinity.define_follow(module)
    f = module.function("phase_by_phase", [POINTER, S64])
    job, limit = Job(f.args[0]), f.var(f.args[1])
    for number in f.loop(job.plan["phases"]):
        phase = job.phase(number, limit.value)
        for _ in f.when(phase.threads > 1):
            for _ in f.when(job.kernel.flag("team")):
                for _ in f.when(Team(job.kernel.pointer("team")).flag("GOMP_parallel")):
                    f.call(on_team, job.base, number, limit.value)
                    f.ret()
            pool = Pool(job.state.pointer("pool"))
            # If another caller has the pool, its threads are busy anyway.
            for _ in f.when(compare_exchange(pool.address("lock"), f.const(0), 1).eq(0)):
                cpus = f.call(follow_affinity, job.state.base)
                for _ in f.when(job.state.read_added(job.state, "fits_affinity").ne(0) & (cpus > 0)):
                    limit.value = minimum(limit.value, cpus)
                threads = minimum(phase.threads, limit.value)
                worth = (threads > 1) & workers.worth_waking(job.state, pool, threads, job.plan["work"])
                for _ in f.when(worth):
                    f.call(on_pool, job.base, number, limit.value)
                atomic_store(pool.address("lock"), f.const(0))
                for _ in f.when(worth):
                    f.ret()
            limit.value = 1
        for _ in f.when(phase.tasks > 0):
            job.run(phase, 0, phase.tasks, job.callers_scratch)
    return f


def _define_on_pool(module: Module) -> Function:
    """`on_pool(job, first_phase, limit)`: the phases from that one on, with the pool locked."""
    drain = workers.define_drain(module)
    worker = workers.define_worker(module, drain)
    f = module.function("on_pool", [POINTER, S64, S64])
    job, limit = Job(f.args[0]), f.var(f.args[2])
    state, plan = job.state, job.plan
    pool, mode = Pool(state.pointer("pool")), system.float_mode(f)
    pool.seat(0)["scratch"] = system.buffer_around(job.callers_scratch)
    seated = f.var(1)  # workers are engaged when a phase first has tasks for them
    for number in f.loop(f.args[1], plan["phases"]):
        phase = job.phase(number, limit.value)
        for _ in f.when(phase.threads > seated.value):
            seated.value = _engage(state, pool, worker, phase.threads, plan["thread_bytes"])
            for _ in f.when(seated.value < phase.threads):
                limit.value = seated.value
        threads = minimum(phase.threads, limit.value)
        for _ in f.when(threads.eq(1)):
            job.run(phase, 0, phase.tasks, job.callers_scratch)
        for _ in f.when(threads > 1):
            common = {"run": job.kernel["run"], "block": job["block"], "shared": job["shared"], "float_mode": mode}
            _share_phase(state, pool, drain, common | {"phase": phase.number}, phase.tasks, threads)
    for _ in f.when(plan["thread_bytes"] > system.KEPT_SCRATCH):
        for index in f.loop(1, seated.value):
            state.call("free", pool.seat(index).pointer("scratch"))
            pool.seat(index)["scratch"] = 0
    return f


def _share_phase(
    state: State, pool: Pool, drain: Function, common: dict[str, Value], tasks: Value, threads: Value
) -> None:
    """Deal the tasks out, run a part, and wait for the rest. `common` has the fields that every seat gets."""
    f = state.f
    grain = f.value(ceil_div(tasks, workers.MAX_UNITS))
    units = f.value(ceil_div(tasks, grain))

    def start(index: Value) -> Value:
        """Rounded up, since the caller starts first and should have no less to do than the others."""
        return f.value(ceil_div(units * index, threads))

    def deal(index: Value) -> Value:
        for field, value in (common | {"tasks": tasks, "grain": grain}).items():
            pool.seat(index)[field] = value
        return workers.Range(start(index), start(index + 1), threads).word

    for index in f.loop(1, threads):
        atomic_store(pool.seat(index).address("range"), deal(f.value(index)))
    atomic_update("xchg", pool.seat(0).address("range"), deal(f.const(0)))
    workers.wake(state, pool, threads)
    by_others = f.var(units)
    for seat in workers.seats_from(pool, 0, threads):
        by_others.value -= f.call(drain, seat.base, pool.seat(0).base)
    # The count only grows, so the caller never has to write its cache line.
    goal = pool["counted"] + by_others.value
    pool["counted"] = goal
    system.spin_until(state, lambda: atomic_load(pool.address("done"), S64).eq(goal))


def _engage(state: State, pool: Pool, worker: Function, wanted: Value, scratch_bytes: Value) -> Value:
    """Give the first seats a thread and scratch. Returns how many are ready, which is fewer if the system refuses."""
    f = state.f
    ready = f.var(1)
    for leave_if in f.repeat(lambda: ready.value < wanted):
        seat = pool.seat(ready.value)
        for _ in f.when(system.capacity(seat.pointer("scratch")) < scratch_bytes):
            state.call("free", seat.pointer("scratch"))
            seat["scratch"] = system.allocate(state, scratch_bytes)
            leave_if(is_null(seat.pointer("scratch")))
        for _ in f.when(ready.value > pool["workers"]):
            leave_if(seat_thread(state, pool, worker, ready.value).ne(0))
            state.call("pthread_detach", seat["thread"])
        ready.value += 1
    return ready.value


def seat_thread(state: State, pool: Pool, worker: Function, index: Value) -> Value:
    """Starts the next seat's thread, or gives the error. Signals belong to the program's own threads, so it takes only
    those of its own faults, which would kill the process if they were blocked."""
    f, seat = state.f, pool.seat(index)
    every, before = f.stack(_SIGSET_BYTES), f.stack(_SIGSET_BYTES)
    seat["state"], seat["index"] = state.base, index
    state.call("sigfillset", every)
    store(every, load(every, S64) & ~sum(1 << number - 1 for number in (system.SIGBUS, system.SIGSEGV)))
    state.call("pthread_sigmask", _SIG_SETMASK, every, before)
    error = state.call("pthread_create", seat.address("thread"), system.null(f), f.address(worker), seat.base)
    state.call("pthread_sigmask", _SIG_SETMASK, before, system.null(f))
    for _ in f.when(error.eq(0)):
        pool["workers"] = index
    return error
