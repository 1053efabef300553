"""The text of a context's last failure. A template is bytes in which a mark stands for one of the frame's registers."""

from collections.abc import Iterable
from typing import NamedTuple

from kernelgen.config.graph import MAX_RANK
from kernelgen.hardware.dtypes import POINTER, S32, S64, U8, U64
from kernelgen.lang import Function, Module, Numeric, Value, Var, View, load, minimum, select
from kernelgen.standalone.records import MESSAGE_BYTES, ContextHandle, CTensor

_NUMBER, _SHAPE = 1, 2  # the marks. A register's number follows each, in four bytes
_LONGEST_PART = 200  # so that a long name leaves room for the cause


class ShapeAt(NamedTuple):
    """Stands for the shape of the tensor whose address is in this register."""

    register: int


def template(parts: Iterable[str | int | ShapeAt]) -> bytes:
    """A number stands for the content of that register. Text becomes printable ASCII."""
    return b"".join(map(_encoded, parts))


def _encoded(part: str | int | ShapeAt) -> bytes:
    if isinstance(part, ShapeAt):
        return bytes([_SHAPE]) + part.register.to_bytes(4, "little")
    if isinstance(part, int):
        return bytes([_NUMBER]) + part.to_bytes(4, "little")
    return "".join(x if x.isascii() and x.isprintable() else ascii(x)[1:-1] for x in part[:_LONGEST_PART]).encode()


class _Writer(NamedTuple):
    """Appends to a message. What does not fit is dropped."""

    message: View
    length: Var

    def character(self, code: Numeric) -> None:
        f = self.message.pointer.f
        for _ in f.when(self.length.value < MESSAGE_BYTES - 1):
            self.message.set(self.length.value, f.value(code).to(U8))
            self.length.value += 1

    def number(self, number: Value) -> None:
        f = number.f
        for _ in f.when(number < 0):
            self.character(ord("-"))
        magnitude = select(number < 0, -number, number).to(U64)
        unit = f.var(f.const(1, U64))
        for _ in f.repeat(lambda: unit.value <= magnitude // 10):
            unit.value *= 10
        for _ in f.repeat(lambda: unit.value > 0):
            self.character(magnitude // unit.value % 10 + ord("0"))
            unit.value //= 10

    def shape(self, tensor: CTensor) -> None:
        self.character(ord("["))
        for axis in tensor.f.loop(minimum(tensor["rank"], MAX_RANK)):
            for _ in tensor.f.when(axis > 0):
                self.character(ord(","))
                self.character(ord(" "))
            self.number(tensor.shape.get(axis))
        self.character(ord("]"))


def define_fail(module: Module) -> Function:
    """`status fail(context, status, template)` writes the context's message."""
    f = module.function("fail", [POINTER, S32, POINTER], S32)
    context = ContextHandle(f.args[0])
    status = f.args[1]
    source = f.var(f.args[2])
    write = _Writer(View(context.message, U8), f.var(0))
    for leave_if in f.repeat():
        character = load(source.value, U8)
        leave_if(character.eq(0))
        source.value += 1
        for is_text in f.branch(character > _SHAPE):
            if is_text:
                write.character(character)
                continue
            content = context.frame.get(sum(load(source.value + i, U8).to(S64) << 8 * i for i in range(4)))
            source.value += 4
            for is_number in f.branch(character.eq(_NUMBER)):
                if is_number:
                    write.number(content)
                else:
                    write.shape(CTensor(content.to(POINTER)))
    write.message.set(write.length.value, 0)
    context["status"] = status.to(S64)
    f.ret(status)
    return f
