"""`status walk(frame)`: runs a model's table of steps from the frame's `next`. It is linked into each model."""

from kernelgen.hardware.dtypes import F64, POINTER, S32, S64
from kernelgen.hardware.targets import Target
from kernelgen.lang import Bool, Function, Module, Value, View, load, maximum, minimum, select
from kernelgen.runtime.instructions import LARGEST_READ, MAX_BLOCK, WORDS, Op
from kernelgen.runtime.joining import define_walk_together
from kernelgen.runtime.machine import Machine
from kernelgen_client.contract.frames import WalkStatus

_ARITHMETIC = {Op.ADD: Value.__add__, Op.SUB: Value.__sub__, Op.MUL: Value.__mul__}


def generate(target: Target, prefix: str, joins: bool = False) -> str:
    """With `joins`, it also has the entry of `joining`."""
    module = Module(target)
    if not joins:
        _write_walk(module.function(f"{prefix}_walk", [POINTER], S32, export=True), False)
        return module.text()
    walk = module.function("walk_or_wait", [POINTER, S64], S32)
    _write_walk(walk, walk.args[1].ne(0))
    alone = module.function(f"{prefix}_walk", [POINTER], S32, export=True)
    alone.ret(alone.call(walk, alone.args[0], 0))
    define_walk_together(module, f"{prefix}_walk_together", walk)
    return module.text()


def _write_walk(f: Function, waits: Bool) -> None:
    """If it `waits`, it stops in front of a product that other frames may join."""
    m = Machine.of(f.args[0])
    block = View(f.stack(8 * MAX_BLOCK), S64)
    deadline = f.var(0)
    for _ in f.repeat():
        operation, a, b, c = (m.word(i) for i in range(WORDS))
        m.next.value += 4 * WORDS
        for op in f.switch(operation, map(int, Op)):
            match op:
                case Op.STOP:
                    m.leave(WalkStatus.DONE, back=WORDS)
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
                    m.leave(WalkStatus.WAITS, waits & c.ne(0), back=WORDS)
                    m.fill(block)
                    m["detail"] = b
                    m.run(a, block)
                    m.leave(WalkStatus.PAUSED, m["stepping"].ne(0))
                    m.pause_if_due(deadline)
                case Op.FETCH:
                    m["address"] = m[b]
                    m["detail"] = a
                    m.leave(WalkStatus.WANTS_WEIGHT)
                case Op.GROW:
                    m.grow(a, m[b], m[c])
                case Op.JUMP:
                    back = m[a].eq(0) & (b < 0)
                    m.next.value += select(m[a].eq(0), 4 * b, 0)
                    for _ in f.when(back):
                        m.pause_if_due(deadline)
                case Op.DRAW:
                    m[a] = select(m["seed"].ne(0), m["seed"], m.state.system.random_word()) % LARGEST_READ
