"""`status walk(frame)`: runs a model's table of steps from the frame's `next`. It is linked into each model."""

from dataclasses import dataclass

from kernelgen.hardware.dtypes import F64, POINTER, S32, S64, U8
from kernelgen.hardware.targets import Target
from kernelgen.lang import Int, Module, Value, Var, View, load, maximum, minimum, select
from kernelgen.runtime import scratch
from kernelgen.runtime.instructions import HOST, LARGEST_READ, MAX_BLOCK, WORDS, Op
from kernelgen.runtime.layout import State
from kernelgen.runtime.structs import is_null
from kernelgen.runtime.system.table import SystemTable
from kernelgen_client.contract.frames import WalkStatus

_ARITHMETIC = {Op.ADD: Value.__add__, Op.SUB: Value.__sub__, Op.MUL: Value.__mul__}


@dataclass(frozen=True)
class _Machine:
    frame: View
    next: Var  # the offset of the next instruction in the image

    def __getitem__(self, register: str | Int) -> Value:
        return self.frame.get(HOST.index(register) if isinstance(register, str) else register)

    def __setitem__(self, register: str | Int, value: Int) -> None:
        self.frame.set(HOST.index(register) if isinstance(register, str) else register, value)

    def word(self, index: Int) -> Value:
        return View(self["image"].to(POINTER) + self.next.value, S32).get(index).to(S64)

    def leave(self, status: Int, when: Value | bool = True) -> None:
        f = self.frame.pointer.f
        for _ in f.when(when):
            self["next"] = self.next.value
            f.ret(f.value(status).to(S32))

    def fill(self, block: View) -> None:
        """Copies the registers that follow the instruction into an argument block."""
        count = self.word(0)
        for i in block.pointer.f.loop(count):
            block.set(i, self[self.word(1 + i)])
        self.next.value += 4 * (1 + count)


def generate(target: Target, prefix: str) -> str:
    module = Module(target)
    f = module.function(f"{prefix}_walk", [POINTER], S32, export=True)
    frame = View(f.args[0], S64)
    block = View(f.stack(8 * MAX_BLOCK), S64)
    m = _Machine(frame, f.var(frame.get(HOST.index("next"))))
    state = State(m["state"].to(POINTER))
    deadline = f.var(0)
    for _ in f.repeat():
        operation, a, b, c = (m.word(i) for i in range(WORDS))
        m.next.value += 4 * WORDS
        for op in f.switch(operation, map(int, Op)):
            match op:
                case Op.STOP:
                    m.leave(WalkStatus.DONE)
                case Op.SET:
                    m[a] = b & 0xFFFFFFFF | c << 32
                case Op.ADD | Op.SUB | Op.MUL:
                    function = _ARITHMETIC[Op(op)]
                    m.leave(WalkStatus.OVERFLOW, abs(function(m[b].to(F64), m[c].to(F64))) > 9e18)
                    m[a] = function(m[b], m[c])
                case Op.DIV:
                    m[a] = select(m[c].eq(0), 0, m[b] // select(m[c].eq(0), 1, m[c]))
                case Op.MIN:
                    m[a] = minimum(m[b], m[c])
                case Op.MAX:
                    m[a] = maximum(m[b], m[c])
                case Op.REQUIRE:
                    m.leave(c, select(b.eq(0), m[a] < 0, m[a].ne(0)))
                case Op.READ:
                    m[a] = load(m[b].to(POINTER), S64)
                case Op.CALL:
                    m.fill(block)
                    m[a] = f.call_pointer(m[b].to(POINTER), S64, block.pointer, m[c])
                case Op.RUN:
                    m.fill(block)
                    m["detail"] = b
                    execute = m["execute"].to(POINTER)
                    status = f.call_pointer(execute, S32, state.base, frame.at(a).pointer, block.pointer)
                    m.leave(select(status < 0, WalkStatus.NO_MEMORY, WalkStatus.REFUSED), status.ne(0))
                    m.leave(WalkStatus.PAUSED, m["stepping"].ne(0))
                    _pause_if_due(m, state.system, deadline)
                case Op.FETCH:
                    m["address"] = m[b]
                    m["detail"] = a
                    m.leave(WalkStatus.WANTS_WEIGHT)
                case Op.GROW:
                    _grow(m, state.system, a, m[b], m[c])
                case Op.JUMP:
                    back = m[a].eq(0) & (b < 0)
                    m.next.value += select(m[a].eq(0), 4 * b, 0)
                    for _ in f.when(back):
                        _pause_if_due(m, state.system, deadline)
                case Op.DRAW:
                    m[a] = select(m["seed"].ne(0), m["seed"], state.system.random_word()) % LARGEST_READ
    return module.text()


def _pause_if_due(m: _Machine, system: SystemTable, deadline: Var) -> None:
    """The deadline is 0 until the first look at the clock sets it. The coarse clock makes a look almost free."""
    f = m.frame.pointer.f
    for _ in f.when(m["patience"].ne(0)):
        now = system.coarse_nanoseconds()
        deadline.value = select(deadline.value.eq(0), now + m["patience"], deadline.value)
        for _ in f.when(now > deadline.value):
            m["detail"] = -1
            m["paused_at"] = system.nanoseconds()
            m.leave(WalkStatus.PAUSED)


def _grow(m: _Machine, system: SystemTable, register: Value, size: Value, kept: Value) -> None:
    """A buffer that keeps its contents doubles, so that appending to it takes linear time."""
    f = size.f
    old = m[register].to(POINTER)
    for _ in f.when(scratch.capacity(old) <= size):
        m.leave(WalkStatus.NO_MEMORY, size > LARGEST_READ)
        new = scratch.allocate(system, maximum(size + 1, 2 * kept))
        m.leave(WalkStatus.NO_MEMORY, is_null(new))
        for i in f.loop(0, kept, 64):  # a capacity is whole cache lines
            View(scratch.contents(new), U8).at(i).store(View(scratch.contents(old), U8).at(i).load(64))
        system.free(old)
        m[register] = new.to(S64)
        m[register + 1] = scratch.contents(new).to(S64)
