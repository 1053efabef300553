"""Instructions that LLVM has no intrinsic for.

They are written as bytes, since llvmlite has an assembler for the host alone and any host builds for any target.
"""

from llvmlite import ir

from kernelgen.dtypes import DType
from kernelgen.lang.function import Function
from kernelgen.lang.value import Numeric, Value, llvm_type


class _MachineCode(ir.Function):  # type: ignore[misc]
    """A function whose body is raw bytes: LLVM emits "prologue data" at the entry, and `naked` adds nothing to it."""

    code = b""

    def descr_body(self, buf: list[str]) -> None:
        buf.append("  unreachable\n")

    def descr_prototype(self, buf: list[str]) -> None:
        super().descr_prototype(buf)
        data = ir.Constant(ir.ArrayType(ir.IntType(8), len(self.code)), bytearray(self.code))
        buf.append(f"naked noinline nounwind optnone prologue {data}\n")


def call_machine_code(f: Function, name: str, code: bytes, returns: DType, *args: Numeric) -> Value:
    """`code` is a whole function in the C calling convention, its return included."""
    values = [f.value(x).ir for x in args]
    if name not in f.module.ir.globals:
        function = _MachineCode(f.module.ir, ir.FunctionType(llvm_type(returns), [x.type for x in values]), name)
        function.linkage, function.code = "internal", code
        function.append_basic_block()  # which makes it a definition
    return Value(f, f.builder.call(f.module.ir.globals[name], values), returns)
