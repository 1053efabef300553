"""The callers' side of the thread pool. `workers` is the other side.

Each call that is in progress has a *lane*: a seat for every thread, on which it deals out its phases. Workers serve all
lanes, and a caller only its own. A caller runs whatever the workers do not get to, so calls never wait for each other.
"""

from collections.abc import Iterator

from kernelgen.hardware.dtypes import POINTER, S64
from kernelgen.lang import (
    Function,
    Module,
    Value,
    atomic_load,
    atomic_store,
    atomic_update,
    ceil_div,
    clamp,
    maximum,
    minimum,
    select,
)
from kernelgen.runtime import affinity, cores, scratch, workers
from kernelgen.runtime.job import Job, Phase, share_start
from kernelgen.runtime.layout import LANES, Lane, PoolState, State
from kernelgen.runtime.structs import is_null


class ThreadPool:
    """Defines the pool's functions."""

    def __init__(self, module: Module) -> None:
        self.follow_affinity = affinity.define_follow(module)
        self._drain = workers.define_drain(module)
        self._worker = workers.define_worker(module, self._drain)
        self._on_pool = self._define_on_pool(module)

    def share_out(self, job: Job, phase: Phase, limit: Value) -> Value:
        """Runs the rest of the call. It declines if all lanes are taken, since the workers are then busy anyway."""
        f = job.f
        state = job.state
        pool = PoolState(state.pointer("pool"))
        following = f.var(phase.number)
        for lane in _free_lane(pool):
            cpus = f.call(self.follow_affinity, state.base)
            allowed = atomic_load(state.address("threads"), S64, "monotonic")
            room = select(state.flag("fits_affinity") & (cpus > 0), minimum(allowed, cpus), maximum(allowed, cpus))
            threads = minimum(phase.threads, room)
            for _ in f.when((threads > 1) & workers.worth_waking(state.system, pool, lane, threads, job.plan["work"])):
                f.call(self._on_pool, job.base, lane.base, phase.number, limit, room)
                following.value = job.plan["phases"]
        return following.value

    def add_worker(self, state: State) -> Value:
        """Starts the thread of the next seat, or gives false. Only one thread at a time may call this."""
        f = state.f
        pool = PoolState(state.pointer("pool"))
        index = pool["workers"] + 1
        seat = pool.lane(0).seat(index)
        seat["state"] = state.base
        seat["index"] = index
        has_started = state.system.start_thread(seat.address("thread"), f.address(self._worker), seat.base)
        for _ in f.when(has_started):
            atomic_store(pool.address("workers"), index)
        return has_started

    def _define_on_pool(self, module: Module) -> Function:
        """`on_pool(job, lane, first_phase, limit, room)` runs the phases from that one on.

        There is `room` for so many threads to run at once. Each other caller is one of them, and displaces a worker.
        """
        f = module.function("on_pool", [POINTER, POINTER, S64, S64, S64])
        job = Job(f.args[0])
        lane = Lane(f.args[1])
        state, plan = job.state, job.plan
        pool = PoolState(state.pointer("pool"))
        mode = cores.float_mode(f)
        lane.seat(0)["scratch"] = scratch.buffer_around(job.callers_scratch)
        limit = f.var(f.args[3])
        seated = f.var(1)  # workers are engaged when a phase first has tasks for them
        for number in f.loop(f.args[2], plan["phases"]):
            others = atomic_load(pool.address("taken_lanes"), S64, "monotonic").apply("ctpop") - 1
            phase = job.phase(number, clamp(f.args[4] - others, 1, limit.value))
            for _ in f.when(phase.threads > seated.value):
                seated.value = self._engage(state, lane, phase.threads, plan["thread_bytes"])
                for _ in f.when(seated.value < phase.threads):
                    limit.value = seated.value
            threads = minimum(phase.threads, limit.value)
            for _ in f.when(threads.eq(1)):
                job.run_alone(phase)
            for _ in f.when(threads > 1):
                self._share_phase(job, lane, phase._replace(threads=threads), mode)
        for _ in f.when(plan["thread_bytes"] > scratch.MOST_KEPT):
            for index in f.loop(1, seated.value):
                state.system.free(lane.seat(index).pointer("scratch"))
                lane.seat(index)["scratch"] = 0
        return f

    def _share_phase(self, job: Job, lane: Lane, phase: Phase, float_mode: Value) -> None:
        """Deals the tasks out, runs a part, and waits for the rest."""
        f = job.f
        system = job.state.system
        grain = f.value(ceil_div(phase.tasks, workers.MAX_UNITS))
        units = f.value(ceil_div(phase.tasks, grain))
        common = {
            "run": job.kernel["run"], "block": job["block"], "shared": job["shared"], "float_mode": float_mode,
            "phase": phase.number, "tasks": phase.tasks, "grain": grain,
        }  # fmt: skip

        def deal(index: Value) -> Value:
            for field, value in common.items():
                lane.seat(index)[field] = value
            begin, end = (share_start(units, each, phase.threads) for each in (index, index + 1))
            return workers.Range(begin, end, phase.threads).word

        for index in f.loop(1, phase.threads):
            atomic_store(lane.seat(index).address("range"), deal(f.value(index)))
        atomic_update("xchg", lane.seat(0).address("range"), deal(f.const(0)))
        workers.wake(system, PoolState(job.state.pointer("pool")), phase.threads)
        by_others = f.var(units)
        for seat in workers.seats_from(lane, 0, phase.threads):
            by_others.value -= f.call(self._drain, seat.base, lane.seat(0).base, 0)
        # The count only grows, so the caller never has to write its cache line.
        goal = lane["counted"] + by_others.value
        lane["counted"] = goal
        cores.spin_until(system, lambda: atomic_load(lane.address("done"), S64).eq(goal))

    def _engage(self, state: State, lane: Lane, wanted: Value, scratch_bytes: Value) -> Value:
        """Gives the first seats a thread and scratch. Returns how many are ready.

        They are fewer if the system refuses, or while another caller is starting threads.
        """
        f = state.f
        pool = PoolState(state.pointer("pool"))
        ready = f.var(1)

        def lacks_thread() -> Value:
            return ready.value > atomic_load(pool.address("workers"), S64)

        for leave_if in f.repeat(lambda: ready.value < wanted):
            seat = lane.seat(ready.value)
            for _ in f.when(scratch.capacity(seat.pointer("scratch")) < scratch_bytes):
                state.system.free(seat.pointer("scratch"))
                seat["scratch"] = scratch.allocate(state.system, scratch_bytes)
                leave_if(is_null(seat.pointer("scratch")))
            for _ in f.when(lacks_thread()):
                for _ in pool.if_unlocked():
                    for _ in f.when(lacks_thread()):
                        for _ in f.when(self.add_worker(state)):
                            state.system.detach(pool.lane(0).seat(ready.value)["thread"])
                leave_if(lacks_thread())
            ready.value += 1
        return ready.value


def _free_lane(pool: PoolState) -> Iterator[Lane]:
    """Runs the body on the first lane that is free, if there is one. A lone caller always gets the same."""
    f = pool.f
    taken = pool.address("taken_lanes")
    number = f.var(0)
    for leave_if in f.repeat(lambda: number.value < LANES):
        bit = f.const(1) << number.value
        leave_if((atomic_update("or", taken, bit) & bit).eq(0))
        number.value += 1
    for _ in f.when(number.value < LANES):
        for _ in f.when(number.value > atomic_load(pool.address("last_lane"), S64)):
            atomic_update("max", pool.address("last_lane"), number.value)
        yield pool.lane(number.value)
        atomic_update("sub", taken, f.const(1) << number.value)
