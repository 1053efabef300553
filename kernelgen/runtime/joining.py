"""`status walk_together(frames, count)`: runs several frames of one model, in one pass over its weights.

Each frame runs alone until it comes to a product with constant weights, and waits there. The rows of all that wait
at one product are copied together, multiplied in one call of its kernel, and copied back. A row's result depends on
no other row, so each frame gets the bits that it would get alone. All state is in the frames, so the caller goes on
after a pause by calling again.
"""

from collections.abc import Iterator

from kernelgen.hardware.dtypes import POINTER, S32, S64, U8
from kernelgen.lang import CACHE_LINE, Function, Int, Module, Value, View, round_up, select
from kernelgen.runtime.instructions import JOINED_ROWS, MAX_BLOCK, WORDS
from kernelgen.runtime.machine import Machine
from kernelgen.runtime.structs import WORD, Struct
from kernelgen_client.contract.frames import WalkStatus


class RowArray(Struct):
    """An argument with `bytes` for each row. If it has a stride, that follows its `slot`, in units of so many bytes."""

    fields = ("slot", "bytes", "stride_unit")


class Meeting(Struct):
    """Describes a product that frames can share. Its `arrays` follow it, and the last of them is dst.

    The product of the lowest `order` runs first. `rows` is the slot of their number, and `buffer` the register of a
    growing buffer for the joined rows.
    """

    fields = ("order", "buffer", "rows", "arrays")

    def array(self, number: Int) -> RowArray:
        return RowArray(self.base + self.size()).neighbour(number)


def define_walk_together(module: Module, name: str, walk: Function) -> None:
    """`walk(frame, 1)` stops in front of such a product. The first frame's `address` says whose status is returned."""
    multiply = _define_multiply(module)
    f = module.function(name, [POINTER, S64], S32, export=True)
    frames, count = f.args
    leader = _machine(frames, 0)
    deadline = f.var(0)
    for _ in f.repeat():
        earliest = f.var(0)
        lowest = f.var(S64.high)
        for number in f.loop(count):
            status = f.call(walk, _machine(frames, number).frame.pointer, 1)
            leader["address"] = number
            f.ret_if(status.ne(WalkStatus.DONE) & status.ne(WalkStatus.WAITS), status)
            for _ in f.when(status.eq(WalkStatus.WAITS)):
                order = _meeting(_machine(frames, number))["order"]
                earliest.value = select(order < lowest.value, number, earliest.value)
                lowest.value = select(order < lowest.value, order, lowest.value)
        f.ret_if(lowest.value.eq(S64.high), WalkStatus.DONE)
        status = f.call(multiply, frames + WORD * earliest.value, count - earliest.value)
        leader["address"] = earliest.value
        f.ret_if(status.ne(0), status)
        leader["address"] = 0
        _machine(frames, 0).pause_if_due(deadline)


def _machine(frames: Value, number: Int) -> Machine:
    return Machine.of(View(frames, S64).get(number).to(POINTER))


def _meeting(m: Machine) -> Meeting:
    """Of the product at which the frame waits."""
    return Meeting(m[m.word(3)].to(POINTER))


def _argument(m: Machine, slot: Value) -> Value:
    return m[m.word(WORDS + 1 + slot)]


def _define_multiply(module: Module) -> Function:
    """`status multiply(frames, count)` runs the product at which the first frame waits, for all that can join it."""
    copy = _define_copy(module)
    f = module.function("multiply", [POINTER, S64], S32)
    frames, count = f.args
    first = _machine(frames, 0)
    meeting = _meeting(first)
    product = first.word(3)
    kernel = first.word(1)
    own_rows = _argument(first, meeting["rows"])
    block = View(f.stack(WORD * MAX_BLOCK), S64)
    first.next.value += 4 * WORDS
    first.fill(block)

    def members() -> Iterator[tuple[Machine, Value]]:
        """Loops over the frames that join, with the number of each one's rows. A frame that is done waits at a STOP."""
        for number in f.loop(select(own_rows <= JOINED_ROWS, count, 1)):
            m = _machine(frames, number)
            for _ in f.when(m.word(3).eq(product)):
                rows = _argument(m, meeting["rows"])
                for _ in f.when((rows <= JOINED_ROWS) | f.value(number).eq(0)):
                    yield m, rows

    total = f.var(0)
    for _, rows in members():
        total.value += rows
    is_joined = total.value > own_rows
    for _ in f.when(is_joined):
        row_bytes = f.var(0)
        for number in f.loop(meeting["arrays"]):
            row_bytes.value += meeting.array(number)["bytes"]
        first.grow(meeting["buffer"], total.value * row_bytes.value + CACHE_LINE * meeting["arrays"], f.const(0))
        end = f.var(first[meeting["buffer"] + 1])
        block.set(meeting["rows"], total.value)
        for number in f.loop(meeting["arrays"]):
            array = meeting.array(number)
            block.set(array["slot"], end.value)
            for _ in f.when(array.flag("stride_unit")):
                block.set(array["slot"] + 1, array["bytes"] // array["stride_unit"])
            for _ in f.when(number < meeting["arrays"] - 1):
                place = f.var(end.value)
                for m, rows in members():
                    start = _argument(m, array["slot"])
                    pitch = _pitch(m, array)
                    for row in f.loop(rows):
                        f.call(copy, place.value, start + row * pitch, array["bytes"])
                        place.value += array["bytes"]
            end.value += round_up(total.value * array["bytes"], CACHE_LINE)
    first.run(kernel, block)
    dst = meeting.array(meeting["arrays"] - 1)
    place = f.var(block.get(dst["slot"]))
    for m, rows in members():
        for _ in f.when(is_joined):
            f.call(copy, _argument(m, dst["slot"]), place.value, rows * dst["bytes"])
            place.value += rows * dst["bytes"]
        m["next"] = m.next.value + 4 * (WORDS + 1 + m.word(WORDS))
    f.ret(0)
    return f


def _pitch(m: Machine, array: RowArray) -> Value:
    """The bytes from one of a frame's rows to the next."""
    return select(array.flag("stride_unit"), _argument(m, array["slot"] + 1) * array["stride_unit"], array["bytes"])


def _define_copy(module: Module) -> Function:
    """`copy(dst, src, bytes)` takes the addresses as numbers."""
    f = module.function("copy", [S64, S64, S64])
    dst, src = (View(address.to(POINTER), U8) for address in f.args[:2])
    size = f.args[2]
    whole = size - size % CACHE_LINE
    for i in f.loop(0, whole, CACHE_LINE):
        dst.at(i).store(src.at(i).load(CACHE_LINE))
    for i in f.loop(whole, size):
        dst.set(i, src.get(i))
    return f
