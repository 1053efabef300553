"""The text of a context's last failure. A template is bytes in which a mark stands for one of the frame's registers."""

from collections.abc import Iterable

from kernelgen.hardware.dtypes import POINTER, S32, S64, U8, U64
from kernelgen.lang import Function, Module, Value, View, load, select
from kernelgen.standalone.records import MESSAGE_BYTES, Context

_MARK = 1  # before a register's number, in four bytes
_DIGITS = 20


def template(parts: Iterable[str | int]) -> bytes:
    """Each number is a register. Text becomes printable ASCII."""

    def encoded(part: str | int) -> bytes:
        if isinstance(part, int):
            return bytes([_MARK]) + part.to_bytes(4, "little")
        return "".join(x if x.isascii() and x.isprintable() else ascii(x)[1:-1] for x in part[:MESSAGE_BYTES]).encode()

    return b"".join(map(encoded, parts))


def define_fail(module: Module) -> Function:
    """`status fail(context, status, template)`. A long message is cut."""
    f = module.function("fail", [POINTER, S32, POINTER], S32)
    context, status, source = Context(f.args[0]), f.args[1], f.var(f.args[2])
    message, length = View(context.message, U8), f.var(0)

    def append(character: Value) -> None:
        message.set(length.value, character.to(U8))
        length.value += 1

    for leave_if in f.repeat(lambda: length.value < MESSAGE_BYTES - _DIGITS - 2):
        character = load(source.value, U8)
        leave_if(character.eq(0))
        source.value += 1
        for is_mark in f.branch(character.eq(_MARK)):
            if not is_mark:
                append(character)
                continue
            register = sum(load(source.value + place, U8).to(S64) << 8 * place for place in range(4))
            number = View(context.frame, S64).get(register)
            source.value += 4
            for _ in f.when(number < 0):
                append(f.const(ord("-")))
            size, unit = select(number < 0, -number, number).to(U64), f.var(f.const(1, U64))
            for _ in f.repeat(lambda: unit.value <= size // 10):  # noqa: B023 (it is called at once)
                unit.value *= 10
            for _ in f.repeat(lambda: unit.value > 0):  # noqa: B023
                append(size // unit.value % 10 + ord("0"))
                unit.value //= 10
    append(f.const(0))
    context["status"] = status.to(S64)
    f.ret(status)
    return f
