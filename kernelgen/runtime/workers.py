"""How the threads of the pool share one phase.

Each thread has a seat, and the caller puts a contiguous range of the phase's tasks on each: the same one at every call,
so that a core finds its weights in its own cache. A thread takes pieces from the front of its range, and then from the
back of the others'. A piece is claimed by compare-and-swap, and only then is the rest of the seat read: a phase cannot
end while a piece is held, so a thread that was descheduled for any time never acts on stale data. The phase ends when
its tasks are done, whoever ran them, so nobody waits for a thread that has not started, or is busy in another lane.
"""

from collections.abc import Iterator
from typing import NamedTuple

from kernelgen.hardware.dtypes import POINTER, S32, S64
from kernelgen.lang import (
    Function,
    Int,
    Module,
    Value,
    atomic_load,
    atomic_update,
    compare_exchange,
    minimum,
    select,
)
from kernelgen.runtime import affinity, cores, scratch
from kernelgen.runtime.job import own_piece
from kernelgen.runtime.layout import Lane, PoolState, Seat, State
from kernelgen.runtime.structs import null
from kernelgen.runtime.system.table import SystemTable

SLEEP_AFTER_NS = 100_000
WORK_TO_WAKE = 200_000  # cycles; few enough that such a call is over well within SLEEP_AFTER_NS
RANGE_BITS = 26
MAX_UNITS = (1 << RANGE_BITS) - 1  # a phase with more tasks is shared out several tasks to a unit
DISMISSED = 1 << RANGE_BITS  # a range of one unit that no thread may claim, on which its seat's thread ends


class Range(NamedTuple):
    """The units of a seat that nobody has claimed, and the number of seats that may claim them, in one word."""

    begin: Value
    end: Value
    threads: Value

    @classmethod
    def of(cls, word: Value) -> "Range":
        return cls(word & MAX_UNITS, word >> RANGE_BITS & MAX_UNITS, word >> 2 * RANGE_BITS)

    @classmethod
    def on(cls, seat: Seat) -> "Range":
        return cls.of(atomic_load(seat.address("range"), S64, "seq_cst"))

    @property
    def word(self) -> Value:
        return self.begin | self.end << RANGE_BITS | self.threads << 2 * RANGE_BITS

    @property
    def units(self) -> Value:
        return self.end - self.begin


def define_drain(module: Module) -> Function:
    """`units drain(seat, own, index)` runs pieces of a seat's range until none is left. `own` is this thread's seat."""
    f = module.function("drain", [POINTER, POINTER, S64], S64)
    seat, own = map(Seat, f.args[:2])
    is_own = seat.base.to(S64).eq(own.base.to(S64))
    index = f.args[2]
    done = f.var(0)
    for leave_if in f.repeat():
        left = Range.on(seat)
        leave_if((left.units <= 0) | (index >= left.threads))
        cut = left.begin + select(is_own, own_piece(left.units), left.units // 2)
        rest = Range(select(is_own, cut, left.begin), select(is_own, left.end, cut), left.threads)
        for _ in f.when(compare_exchange(seat.address("range"), left.word, rest.word).eq(left.word)):
            begin = select(is_own, left.begin, cut)
            end = select(is_own, cut, left.end)
            grain = seat["grain"]
            cores.set_float_mode(seat["float_mode"])
            tasks = begin * grain, minimum(end * grain, seat["tasks"])
            block, shared = seat.pointer("block"), seat.pointer("shared")
            local = scratch.contents(own.pointer("scratch"))
            f.call_pointer(seat.pointer("run"), None, block, seat["phase"], *tasks, shared, local)
            done.value += end - begin
    f.ret(done.value)
    return f


def seats_from(lane: Lane, index: Int, threads: Value) -> Iterator[Seat]:
    """A loop over the seats in use, starting with a thread's own."""
    for step in lane.f.loop(threads):
        place = lane.f.value(index + step)
        yield lane.seat(select(place < threads, place, place - threads))


def define_worker(module: Module, drain: Function) -> Function:
    """`worker(seat)` is the body of a thread. It serves the lanes in turn, a phase at a time."""
    f = module.function("worker", [POINTER], POINTER)
    seat = Seat(f.args[0])
    index = seat["index"]
    state = State(seat.pointer("state"))
    system = state.system
    pool = PoolState(state.pointer("pool"))
    mask_version = f.var(0)
    for _ in f.repeat():
        affinity.adopt(system, pool, mask_version)
        cores.spin_until(system, lambda: _has_work(pool, index), SLEEP_AFTER_NS)
        is_idle = f.var(True)
        for lane in pool.used_lanes():
            own = Range.on(lane.seat(index))
            for _ in f.when(own.units > 0):
                f.ret_if(own.threads.eq(0), null(f))
                is_idle.value = False
                for victim in seats_from(lane, index, own.threads):
                    units = f.call(drain, victim.base, lane.seat(index).base, index)
                    for _ in f.when(units > 0):
                        atomic_update("add", lane.address("done"), units)
        for _ in f.when(is_idle.value):
            _sleep(system, pool, index)
    return f


def _has_work(pool: PoolState, index: Value) -> Value:
    found = pool.f.var(False)
    for lane in pool.used_lanes():
        found.value |= Range.on(lane.seat(index)).units > 0
    return found.value


def _sleep(system: SystemTable, pool: PoolState, index: Value) -> None:
    """`sleepers` has a bit for each sleeper. Later seats share the last, which at worst wakes them for nothing."""
    f = pool.f
    word = pool.address("sleepers")
    bit = (f.const(1) << minimum(index, 31)).to(S32)
    atomic_update("or", word, bit)
    for leave_if in f.repeat():
        sleepers = atomic_load(word, S32, "seq_cst")
        leave_if((sleepers & bit).eq(0) | _has_work(pool, index))
        system.sleep(word, sleepers, bit)


def _sleeping(pool: PoolState, threads: Value) -> Value:
    needed = (pool.f.const(1) << minimum(threads, 32)) - 1
    return atomic_load(pool.address("sleepers"), S32, "seq_cst") & needed.to(S32)


def worth_waking(system: SystemTable, pool: PoolState, lane: Lane, threads: Value, work: Value) -> Value:
    """Waking a worker costs more than it saves on one short call, but not on a run of them."""
    worth = pool.f.var(True)
    for _ in pool.f.when((work < WORK_TO_WAKE) & _sleeping(pool, threads).ne(0)):
        now = system.nanoseconds()
        worth.value = now - lane["passed_over"] < SLEEP_AFTER_NS
        lane["passed_over"] = now
    return worth.value


def wake(system: SystemTable, pool: PoolState, threads: Value) -> None:
    """It must follow a full barrier, so that a worker on its way to sleep either is seen here or sees its range."""
    f = pool.f
    word = pool.address("sleepers")
    bits = _sleeping(pool, threads)
    for _ in f.when(bits.ne(0)):
        atomic_update("and", word, ~bits)
        system.wake(word, bits)
