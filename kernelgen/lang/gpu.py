"""What only a GPU has: thread ids, shared memory, barriers and the warp-wide instructions, as NVVM intrinsics."""

from collections.abc import Sequence

from kernelgen.hardware.dtypes import BF16, F16, F32, POINTER, S32, DType
from kernelgen.lang.builder import IrValue
from kernelgen.lang.function import Function, Module
from kernelgen.lang.spelling import llvm_type
from kernelgen.lang.value import Int, Value

WARP = 32
_GLOBAL, _SHARED = "ptr addrspace(1)", "ptr addrspace(3)"
_TENSOR_MAP = 'ptr byval([128 x i8]) align 64 "nvvm.grid_constant"'  # it is passed by value, and stays where it is


def kernel(module: Module, name: str, parameters: Sequence[DType], threads: int, tensor_maps: int = 0) -> Function:
    """A function that the host launches, with exactly that many threads in each block. Tensor maps come first."""
    f = module.function(name, [*[POINTER] * tensor_maps, *parameters], export=True, baseline=True)
    f.linkage = "ptx_kernel"
    f.attributes.append(f'"nvvm.reqntid"="{threads}"')
    f.attributes.append('"nvvm.minctasm"="1"')  # or the assembler spills, for more blocks than fit anyway
    f.parameter_types[:tensor_maps] = [_TENSOR_MAP] * tensor_maps
    return f


def group_in_clusters(f: Function, blocks: int) -> None:
    """So many consecutive blocks of this kernel run together, and can reach each other's shared memory."""
    f.attributes.append(f'"nvvm.cluster_dim"="{blocks},1,1"')


def _nvvm(f: Function, name: str, returns: str, *args: IrValue | int) -> IrValue:
    """Plain ints are s32."""
    operands = [f.const(x, S32).ir if isinstance(x, int) else x for x in args]
    return f.builder.effect(returns, f.intrinsic_text(f"llvm.nvvm.{name}", returns, operands))


def _nvvm_four(f: Function, name: str, dtype: DType, *args: IrValue) -> list[Value]:
    kind = llvm_type(dtype)
    result = _nvvm(f, name, f"{{{', '.join([kind] * 4)}}}", *args)
    return [Value(f, f.builder.extract(result, i, kind), dtype) for i in range(4)]


def thread_id(f: Function) -> Value:
    return Value(f, _nvvm(f, "read.ptx.sreg.tid.x", "i32"), S32)


def block_id(f: Function) -> Value:
    return Value(f, _nvvm(f, "read.ptx.sreg.ctaid.x", "i32"), S32)


def block_count(f: Function) -> Value:
    return Value(f, _nvvm(f, "read.ptx.sreg.nctaid.x", "i32"), S32)


def uniform(x: Value) -> Value:
    """Lane 0's value. The assembler then knows that the warp agrees on it, and keeps it in a uniform register."""
    return Value(x.f, _nvvm(x.f, "shfl.sync.idx.i32", "i32", -1, x.ir, 0, WARP - 1), S32)


def warp_barrier(f: Function) -> None:
    _nvvm(f, "bar.warp.sync", "void", -1)


def barrier(f: Function) -> None:
    _nvvm(f, "barrier.cta.sync.aligned.all", "void", 0)


def _shared(offset: Value) -> IrValue:
    """Shared memory is one array, whose size the launch gives. Its addresses are s32 offsets in bytes."""
    period = 1024  # of a swizzle
    offset.f.module.symbols["shared_memory"] = f"@shared_memory = external addrspace(3) global [0 x i8], align {period}"
    x = offset.ir
    return offset.f.builder.pure(_SHARED, f"getelementptr i8, {_SHARED} @shared_memory, {x}", x.level)


def shared_address(offset: Value) -> Value:
    """The address of an offset in shared memory, as inline PTX takes it."""
    address = _shared(offset)
    return Value(offset.f, offset.f.builder.pure("i32", f"ptrtoint {address} to i32", address.level), S32)


def load_shared(offset: Value, dtype: DType, lanes: int = 1) -> Value:
    """Load from shared memory, at an offset that is a multiple of the vector's size."""
    kind = llvm_type(dtype, lanes)
    loaded = offset.f.builder.read(kind, f"load {kind}, {_shared(offset)}, align {dtype.bytes * lanes}")
    return Value(offset.f, loaded, dtype, lanes)


def store_shared(offset: Value, value: Value) -> None:
    _store(_shared(offset), value)


def store_aligned(pointer: Value, value: Value) -> None:
    """Store to global memory in one instruction, at a multiple of the vector's size."""
    _store(pointer.ir, value)


def _store(address: IrValue, value: Value) -> None:
    value.f.builder.effect("void", f"store {value.ir}, {address}, align {value.dtype.bytes * value.lanes}")


def copy_async(offset: Value, source: Value, size: int, valid: Int) -> None:
    """Start copying 4 or 16 aligned bytes to shared memory. Only `valid` of them are read; the rest become zero."""
    f = offset.f
    cache = "cg" if size == 16 else "ca"
    operands = _shared(offset), source.cast("addrspacecast", _GLOBAL), offset.like(valid).ir
    _nvvm(f, f"cp.async.{cache}.shared.global.{size}.s", "void", *operands)


def commit_copies(f: Function) -> None:
    """Make a group of the copies that this thread has started since the last one."""
    _nvvm(f, "cp.async.commit.group", "void")


def await_copies(f: Function, pending: int) -> None:
    """Wait for all of this thread's groups but the latest `pending`."""
    _nvvm(f, "cp.async.wait.group", "void", pending)


def load_matrices(offset: Value, *, transposed: bool) -> list[Value]:
    """`ldmatrix`: four 8×8 matrices of 16-bit elements. Lane 8j + r gives the offset of row r of matrix j.

    From each matrix, lane 4g + t receives the elements 2t and 2t + 1 of row g, or of column g if `transposed`.
    """
    form = "x4.trans" if transposed else "x4"
    return _nvvm_four(offset.f, f"ldmatrix.sync.aligned.m8n8.{form}.b16.p3", S32, _shared(offset))


def pick_bytes(low: Value, high: Value, places: Sequence[int]) -> Value:
    """Four of the eight bytes of two words."""
    selector = sum(place << (4 * i) for i, place in enumerate(places))
    return Value(low.f, _nvvm(low.f, "prmt", "i32", low.ir, high.ir, selector), S32)


def multiply_matrices(
    types: tuple[DType, DType], a: Sequence[Value], b: Sequence[Value], c: Sequence[Value]
) -> list[Value]:
    """`mma.sync`: c + a @ b, for a 16×8 result and 32 bytes along k. `a` is four words a lane, and `b` two."""
    f = c[0].f
    words = [x.ir for x in (*a, *b)]
    if types[0] == F16:
        words = [x.cast("bitcast", "<2 x half>") for x in (*a, *b)]
        name = "m16n8k16.row.col.f32.f32"
    elif types[0] == BF16:
        name = "m16n8k16.row.col.bf16"
    else:
        name = "m16n8k32.row.col." + ".".join(dtype.name for dtype in dict.fromkeys(types))
    return _nvvm_four(f, f"mma.{name}", F32 if types[0].is_float else S32, *words, *(x.ir for x in c))
