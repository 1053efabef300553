"""The caller's side of the thread pool. `workers` is the other side."""

from kernelgen.hardware.dtypes import POINTER, S64
from kernelgen.lang import (
    Function,
    Module,
    Value,
    atomic_load,
    atomic_store,
    atomic_update,
    ceil_div,
    compare_exchange,
    minimum,
)
from kernelgen.runtime import affinity, cores, scratch, workers
from kernelgen.runtime.job import Job, Phase
from kernelgen.runtime.layout import PoolState, State
from kernelgen.runtime.structs import is_null


class ThreadPool:
    """Defines the pool's functions."""

    def __init__(self, module: Module) -> None:
        self.follow_affinity = affinity.define_follow(module)
        self._drain = workers.define_drain(module)
        self._worker = workers.define_worker(module, self._drain)
        self._on_pool = self._define_on_pool(module)

    def share_out(self, job: Job, phase: Phase, limit: Value) -> Value:
        """Runs the rest of the call. It declines if another caller has the pool, whose threads are then busy anyway."""
        f = job.f
        state = job.state
        pool = PoolState(state.pointer("pool"))
        following = f.var(phase.number)
        for _ in f.when(compare_exchange(pool.address("lock"), f.const(0), 1).eq(0)):
            most = f.var(limit)
            cpus = f.call(self.follow_affinity, state.base)
            for _ in f.when(state.flag("fits_affinity") & (cpus > 0)):
                most.value = minimum(limit, cpus)
            threads = minimum(phase.threads, most.value)
            for _ in f.when((threads > 1) & workers.worth_waking(state.system, pool, threads, job.plan["work"])):
                f.call(self._on_pool, job.base, phase.number, most.value)
                following.value = job.plan["phases"]
            atomic_store(pool.address("lock"), f.const(0))
        return following.value

    def add_worker(self, state: State) -> Value:
        """Starts the thread of the next seat, or gives false."""
        f = state.f
        pool = PoolState(state.pointer("pool"))
        index = pool["workers"] + 1
        seat = pool.seat(index)
        seat["state"] = state.base
        seat["index"] = index
        has_started = state.system.start_thread(seat.address("thread"), f.address(self._worker), seat.base)
        for _ in f.when(has_started):
            pool["workers"] = index
        return has_started

    def _define_on_pool(self, module: Module) -> Function:
        """`on_pool(job, first_phase, limit)` runs the phases from that one on, with the pool locked."""
        f = module.function("on_pool", [POINTER, S64, S64])
        job = Job(f.args[0])
        state, plan = job.state, job.plan
        pool = PoolState(state.pointer("pool"))
        mode = cores.float_mode(f)
        pool.seat(0)["scratch"] = scratch.buffer_around(job.callers_scratch)
        limit = f.var(f.args[2])
        seated = f.var(1)  # workers are engaged when a phase first has tasks for them
        for number in f.loop(f.args[1], plan["phases"]):
            phase = job.phase(number, limit.value)
            for _ in f.when(phase.threads > seated.value):
                seated.value = self._engage(state, pool, phase.threads, plan["thread_bytes"])
                for _ in f.when(seated.value < phase.threads):
                    limit.value = seated.value
            threads = minimum(phase.threads, limit.value)
            for _ in f.when(threads.eq(1)):
                job.run_alone(phase)
            for _ in f.when(threads > 1):
                self._share_phase(job, pool, phase._replace(threads=threads), mode)
        for _ in f.when(plan["thread_bytes"] > scratch.MOST_KEPT):
            for index in f.loop(1, seated.value):
                state.system.free(pool.seat(index).pointer("scratch"))
                pool.seat(index)["scratch"] = 0
        return f

    def _share_phase(self, job: Job, pool: PoolState, phase: Phase, float_mode: Value) -> None:
        """Deals the tasks out, runs a part, and waits for the rest."""
        f = job.f
        system = job.state.system
        grain = f.value(ceil_div(phase.tasks, workers.MAX_UNITS))
        units = f.value(ceil_div(phase.tasks, grain))
        common = {
            "run": job.kernel["run"], "block": job["block"], "shared": job["shared"], "float_mode": float_mode,
            "phase": phase.number, "tasks": phase.tasks, "grain": grain,
        }  # fmt: skip

        def start(index: Value) -> Value:
            """It rounds up, since the caller starts first and should have no less to do than the others."""
            return f.value(ceil_div(units * index, phase.threads))

        def deal(index: Value) -> Value:
            for field, value in common.items():
                pool.seat(index)[field] = value
            return workers.Range(start(index), start(index + 1), phase.threads).word

        for index in f.loop(1, phase.threads):
            atomic_store(pool.seat(index).address("range"), deal(f.value(index)))
        atomic_update("xchg", pool.seat(0).address("range"), deal(f.const(0)))
        workers.wake(system, pool, phase.threads)
        by_others = f.var(units)
        for seat in workers.seats_from(pool, 0, phase.threads):
            by_others.value -= f.call(self._drain, seat.base, pool.seat(0).base)
        # The count only grows, so the caller never has to write its cache line.
        goal = pool["counted"] + by_others.value
        pool["counted"] = goal
        cores.spin_until(system, lambda: atomic_load(pool.address("done"), S64).eq(goal))

    def _engage(self, state: State, pool: PoolState, wanted: Value, scratch_bytes: Value) -> Value:
        """Gives the first seats a thread and scratch. Returns how many are ready: fewer if the system refuses."""
        f = state.f
        ready = f.var(1)
        for leave_if in f.repeat(lambda: ready.value < wanted):
            seat = pool.seat(ready.value)
            for _ in f.when(scratch.capacity(seat.pointer("scratch")) < scratch_bytes):
                state.system.free(seat.pointer("scratch"))
                seat["scratch"] = scratch.allocate(state.system, scratch_bytes)
                leave_if(is_null(seat.pointer("scratch")))
            for _ in f.when(ready.value > pool["workers"]):
                leave_if(~self.add_worker(state))
                state.system.detach(seat["thread"])
            ready.value += 1
        return ready.value
