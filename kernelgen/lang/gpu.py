"""What only a GPU has: thread ids, shared memory, barriers and the warp-wide instructions, as NVVM intrinsics."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from kernelgen.hardware.dtypes import BF16, F16, F32, POINTER, S32, DType
from kernelgen.lang.function import Function, Module
from kernelgen.lang.value import I32, Int, Value, llvm_type

WARP = 32
_GLOBAL, _SHARED = ir.PointerType(addrspace=1), ir.PointerType(addrspace=3)


class _TensorMap(ir.values.ArgumentAttributes):  # type: ignore[misc]
    """Marks a pointer as 128 bytes that are passed by value and stay where they are. llvmlite cannot spell that."""

    def _to_list(self, typ: Any) -> list[str]:
        return ["byval([128 x i8])", "align 64", '"nvvm.grid_constant"']


def kernel(module: Module, name: str, parameters: Sequence[DType], threads: int, tensor_maps: int = 0) -> Function:
    """A function that the host launches, with exactly that many threads in each block. Tensor maps come first."""
    f = module.function(name, [*[POINTER] * tensor_maps, *parameters], export=True, baseline=True)
    f.ir.calling_convention = "ptx_kernel"
    set.add(f.ir.attributes, f'"nvvm.reqntid"="{threads}"')
    set.add(f.ir.attributes, '"nvvm.minctasm"="1"')  # or the assembler spills, for more blocks than fit anyway
    for parameter in f.ir.args[:tensor_maps]:
        parameter.attributes = _TensorMap()
    return f


def group_in_clusters(f: Function, blocks: int) -> None:
    """So many consecutive blocks of this kernel run together, and can reach each other's shared memory."""
    set.add(f.ir.attributes, f'"nvvm.cluster_dim"="{blocks},1,1"')


def _nvvm(f: Function, name: str, returns: Any, *args: Any) -> Any:
    return f.builder.call(f.module.declare(f"llvm.nvvm.{name}", returns, [x.type for x in args]), args)


def _nvvm_four(f: Function, name: str, dtype: DType, *args: Any) -> list[Value]:
    result = _nvvm(f, name, ir.LiteralStructType([llvm_type(dtype)] * 4), *args)
    return [Value(f, f.builder.extract_value(result, i), dtype) for i in range(4)]


def thread_id(f: Function) -> Value:
    return Value(f, _nvvm(f, "read.ptx.sreg.tid.x", I32), S32)


def block_id(f: Function) -> Value:
    return Value(f, _nvvm(f, "read.ptx.sreg.ctaid.x", I32), S32)


def block_count(f: Function) -> Value:
    return Value(f, _nvvm(f, "read.ptx.sreg.nctaid.x", I32), S32)


def uniform(x: Value) -> Value:
    """Lane 0's value. The assembler then knows that the warp agrees on it, and keeps it in a uniform register."""
    return Value(x.f, _nvvm(x.f, "shfl.sync.idx.i32", I32, I32(-1), x.ir, I32(0), I32(WARP - 1)), S32)


def warp_barrier(f: Function) -> None:
    _nvvm(f, "bar.warp.sync", ir.VoidType(), I32(-1))


def barrier(f: Function) -> None:
    _nvvm(f, "barrier.cta.sync.aligned.all", ir.VoidType(), I32(0))


def _shared(offset: Value) -> Any:
    """Shared memory is one array, whose size the launch gives. Its addresses are s32 offsets in bytes."""
    module = offset.f.module.ir
    if "shared_memory" not in module.globals:
        memory = ir.GlobalVariable(module, ir.ArrayType(ir.IntType(8), 0), "shared_memory", addrspace=3)
        memory.align = 1024  # the period of a swizzle
        memory.type = _SHARED
    return offset.f.builder.gep(module.globals["shared_memory"], [offset.ir], source_etype=ir.IntType(8))


def shared_address(offset: Value) -> Value:
    """The address of an offset in shared memory, as inline PTX takes it."""
    return Value(offset.f, offset.f.builder.ptrtoint(_shared(offset), I32), S32)


def load_shared(offset: Value, dtype: DType, lanes: int = 1) -> Value:
    """Load from shared memory, at an offset that is a multiple of the vector's size."""
    llvm = offset.f.builder.load(_shared(offset), align=dtype.bytes * lanes, typ=llvm_type(dtype, lanes))
    return Value(offset.f, llvm, dtype, lanes)


def store_shared(offset: Value, value: Value) -> None:
    offset.f.builder.store(value.ir, _shared(offset), align=value.dtype.bytes * value.lanes)


def store_aligned(pointer: Value, value: Value) -> None:
    """Store to global memory in one instruction, at a multiple of the vector's size."""
    pointer.f.builder.store(value.ir, pointer.ir, align=value.dtype.bytes * value.lanes)


def copy_async(offset: Value, source: Value, size: int, valid: Int) -> None:
    """Start copying 4 or 16 aligned bytes to shared memory. Only `valid` of them are read; the rest become zero."""
    f = offset.f
    cache = "cg" if size == 16 else "ca"
    operands = _shared(offset), f.builder.addrspacecast(source.ir, _GLOBAL), offset.like(valid).ir
    _nvvm(f, f"cp.async.{cache}.shared.global.{size}.s", ir.VoidType(), *operands)


def commit_copies(f: Function) -> None:
    """Make a group of the copies that this thread has started since the last one."""
    _nvvm(f, "cp.async.commit.group", ir.VoidType())


def await_copies(f: Function, pending: int) -> None:
    """Wait for all of this thread's groups but the latest `pending`."""
    _nvvm(f, "cp.async.wait.group", ir.VoidType(), I32(pending))


def load_matrices(offset: Value, *, transposed: bool) -> list[Value]:
    """`ldmatrix`: four 8×8 matrices of 16-bit elements. Lane 8j + r gives the offset of row r of matrix j.

    From each matrix, lane 4g + t receives the elements 2t and 2t + 1 of row g, or of column g if `transposed`.
    """
    form = "x4.trans" if transposed else "x4"
    return _nvvm_four(offset.f, f"ldmatrix.sync.aligned.m8n8.{form}.b16.p3", S32, _shared(offset))


def pick_bytes(low: Value, high: Value, places: Sequence[int]) -> Value:
    """Four of the eight bytes of two words."""
    selector = sum(place << (4 * i) for i, place in enumerate(places))
    return Value(low.f, _nvvm(low.f, "prmt", I32, low.ir, high.ir, I32(selector)), S32)


def multiply_matrices(
    types: tuple[DType, DType], a: Sequence[Value], b: Sequence[Value], c: Sequence[Value]
) -> list[Value]:
    """`mma.sync`: c + a @ b, for a 16×8 result and 32 bytes along k. `a` is four words a lane, and `b` two."""
    f = c[0].f
    words = [x.ir for x in (*a, *b)]
    if types[0] == F16:
        words = [f.builder.bitcast(word, ir.VectorType(ir.HalfType(), 2)) for word in words]
        name = "m16n8k16.row.col.f32.f32"
    elif types[0] == BF16:
        name = "m16n8k16.row.col.bf16"
    else:
        name = "m16n8k32.row.col." + ".".join(dtype.name for dtype in dict.fromkeys(types))
    return _nvvm_four(f, f"mma.{name}", F32 if types[0].is_float else S32, *words, *(x.ir for x in c))
