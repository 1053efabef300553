"""A frame as the walker sees it: its registers, and its place in the table of steps."""

from dataclasses import dataclass

from kernelgen.hardware.dtypes import POINTER, S32, S64, U8
from kernelgen.lang import Int, Value, Var, View, maximum, select
from kernelgen.runtime import scratch
from kernelgen.runtime.instructions import HOST, LARGEST_READ
from kernelgen.runtime.layout import State
from kernelgen.runtime.structs import is_null
from kernelgen_client.contract.frames import WalkStatus


@dataclass(frozen=True)
class Machine:
    """Its methods may return a status from the function that they are written into."""

    frame: View
    next: Var  # the offset of the next instruction in the image

    @classmethod
    def of(cls, address: Value) -> "Machine":
        frame = View(address, S64)
        return cls(frame, address.f.var(frame.get(HOST.index("next"))))

    def __getitem__(self, register: str | Int) -> Value:
        return self.frame.get(HOST.index(register) if isinstance(register, str) else register)

    def __setitem__(self, register: str | Int, value: Int) -> None:
        self.frame.set(HOST.index(register) if isinstance(register, str) else register, value)

    @property
    def state(self) -> State:
        return State(self["state"].to(POINTER))

    def word(self, index: Int) -> Value:
        return View(self["image"].to(POINTER) + self.next.value, S32).get(index).to(S64)

    def leave(self, status: Int, when: Value | bool = True, back: int = 0) -> None:
        """The next call goes on `back` words before the next instruction."""
        f = self.frame.pointer.f
        for _ in f.when(when):
            self["next"] = self.next.value - 4 * back
            f.ret(f.value(status).to(S32))

    def fill(self, block: View) -> None:
        """Copies the registers that follow the instruction into an argument block."""
        count = self.word(0)
        for i in block.pointer.f.loop(count):
            block.set(i, self[self.word(1 + i)])
        self.next.value += 4 * (1 + count)

    def run(self, record: Value, block: View) -> None:
        """Runs the kernel whose record begins at that register."""
        execute = self["execute"].to(POINTER)
        status = execute.f.call_pointer(execute, S32, self.state.base, self.frame.at(record).pointer, block.pointer)
        self.leave(select(status < 0, WalkStatus.NO_MEMORY, WalkStatus.REFUSED), status.ne(0))

    def pause_if_due(self, deadline: Var) -> None:
        """The deadline is 0 until the first look at the clock sets it. The coarse clock makes a look almost free."""
        f = self.frame.pointer.f
        for _ in f.when(self["patience"].ne(0)):
            now = self.state.system.coarse_nanoseconds()
            deadline.value = select(deadline.value.eq(0), now + self["patience"], deadline.value)
            for _ in f.when(now > deadline.value):
                self["detail"] = -1
                self["paused_at"] = self.state.system.nanoseconds()
                self.leave(WalkStatus.PAUSED)

    def grow(self, register: Value, size: Value, kept: Value) -> None:
        """A buffer that keeps its contents doubles, so that appending to it takes linear time."""
        f = size.f
        system = self.state.system
        old = self[register].to(POINTER)
        for _ in f.when(scratch.capacity(old) <= size):
            self.leave(WalkStatus.NO_MEMORY, size > LARGEST_READ)
            new = scratch.allocate(system, maximum(size + 1, 2 * kept))
            self.leave(WalkStatus.NO_MEMORY, is_null(new))
            for i in f.loop(0, kept, 64):  # a capacity is whole cache lines
                View(scratch.contents(new), U8).at(i).store(View(scratch.contents(old), U8).at(i).load(64))
            system.free(old)
            self[register] = new.to(S64)
        # A stream may have put its cache's address there.
        self[register + 1] = scratch.contents(self[register].to(POINTER)).to(S64)
