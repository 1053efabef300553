"""Instructions that LLVM has no intrinsic for, and what only an object for a C program may hold.

Instructions are bytes here, since llvmlite has an assembler for the host alone and any host builds for any target.
"""

from typing import Any

from llvmlite import ir

from kernelgen.hardware.dtypes import POINTER, DType
from kernelgen.lang.function import Function
from kernelgen.lang.value import Numeric, Value, llvm_type


class _MachineCode(ir.Function):  # type: ignore[misc]
    """A function whose body is raw bytes: LLVM emits "prologue data" at the entry, and `naked` adds nothing to it."""

    code = b""
    alignment = 4

    def descr_body(self, buf: list[str]) -> None:
        buf.append("  unreachable\n")

    def descr_prototype(self, buf: list[str]) -> None:
        super().descr_prototype(buf)
        data = ir.Constant(ir.ArrayType(ir.IntType(8), len(self.code)), bytearray(self.code))
        buf.append(f"naked noinline nounwind optnone align {self.alignment} prologue {data}\n")


def call_machine_code(f: Function, name: str, code: bytes, returns: DType, *args: Numeric) -> Value:
    """`code` is a whole function in the C calling convention, its return included."""
    values = [f.value(x).ir for x in args]
    function = _define(f, name, code, 16, ir.FunctionType(llvm_type(returns), [x.type for x in values]))
    return Value(f, f.builder.call(function, values), returns)


def machine_code(f: Function, name: str, code: bytes, alignment: int) -> Value:
    """The address of bytes in executable memory."""
    return _address(f, _define(f, name, code, alignment, ir.FunctionType(ir.VoidType(), [])))


def _define(f: Function, name: str, code: bytes, alignment: int, signature: Any) -> Any:
    if name not in f.module.ir.globals:
        function = _MachineCode(f.module.ir, signature, name)
        function.linkage = "internal"
        function.code = code
        function.alignment = alignment
        function.append_basic_block()  # which makes it a definition
    return f.module.ir.globals[name]


def external(f: Function, name: str) -> Value:
    """The address of a library's function."""
    return _address(f, f.module.declare(name, ir.VoidType(), []))


def variable(f: Function, name: str, size: int = 8) -> Value:
    """The address of that many writable bytes, which are whole words and start as zeros."""
    return _address(f, _data(f, name, ir.Constant(ir.ArrayType(ir.IntType(64), size // 8), None)))


def text(f: Function, content: bytes) -> Value:
    """The address of constant bytes, which a zero follows."""
    data = _data(f, "text", ir.Constant(ir.ArrayType(ir.IntType(8), len(content) + 1), bytearray(content + b"\0")))
    data.global_constant = data.unnamed_addr = True
    return _address(f, data)


def _data(f: Function, name: str, initial: Any) -> Any:
    data = ir.GlobalVariable(f.module.ir, initial.type, f.module.ir.get_unique_name(name))
    data.initializer = initial
    data.linkage = "private"
    return data


def _address(f: Function, symbol: Any) -> Value:
    return Value(f, ir.FormattedConstant(ir.PointerType(), symbol.get_reference()), POINTER)
