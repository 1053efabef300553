"""Instructions that LLVM has no intrinsic for, and what only an object for a C program may hold.

Instructions are bytes here, since llvmlite has an assembler for the host alone and any host builds for any target.
"""

from kernelgen.hardware.dtypes import POINTER, DType
from kernelgen.lang.builder import IrValue
from kernelgen.lang.function import Function
from kernelgen.lang.spelling import llvm_bytes, llvm_type
from kernelgen.lang.value import Numeric, Value


def call_machine_code(f: Function, name: str, code: bytes, returns: DType, *args: Numeric) -> Value:
    """`code` is a whole function in the C calling convention, its return included."""
    values = [f.value(x) for x in args]
    parameters = ", ".join(llvm_type(x.dtype, x.lanes) for x in values)
    _define(f, name, f'{llvm_type(returns)} @"{name}"({parameters})', code, 16)
    return f.call_pointer(_address(f, name), returns, *values)


def machine_code(f: Function, name: str, code: bytes, alignment: int) -> Value:
    """The address of bytes in executable memory."""
    _define(f, name, f'void @"{name}"()', code, alignment)
    return _address(f, name)


def _define(f: Function, name: str, prototype: str, code: bytes, alignment: int) -> None:
    """A function whose body is raw bytes: LLVM emits "prologue data" at the entry, and `naked` adds nothing to it."""
    if name not in f.module.symbols:
        attributes = f"naked noinline nounwind optnone align {alignment} prologue {llvm_bytes(code)}"
        f.module.symbols[name] = f"define internal {prototype} {attributes} {{\n  unreachable\n}}"


def external(f: Function, name: str) -> Value:
    """The address of a library's function."""
    f.module.declare(name, "void", [])
    return _address(f, name)


def variable(f: Function, name: str, size: int = 8) -> Value:
    """The address of that many writable bytes, which are whole words and start as zeros."""
    return Value(f, f.module.data(name, f"global [{size // 8} x i64] zeroinitializer"), POINTER)


def text(f: Function, content: bytes) -> Value:
    """The address of constant bytes, which a zero follows."""
    return Value(f, f.module.data("text", f"unnamed_addr constant {llvm_bytes(content + bytes(1))}"), POINTER)


def _address(f: Function, name: str) -> Value:
    return Value(f, IrValue("ptr", f'@"{name}"'), POINTER)
