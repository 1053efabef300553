"""Loads and stores: whole and partial vectors, atomics, and views with strides."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from llvmlite import ir

from kernelgen.hardware.dtypes import S32, DType
from kernelgen.lang.function import Function
from kernelgen.lang.lanes import concatenate
from kernelgen.lang.numeric import known, maximum, minimum
from kernelgen.lang.value import Int, Numeric, Value, llvm_type


def load(pointer: Value, dtype: DType, lanes: int = 1, *, aligned: bool = False) -> Value:
    """`aligned` promises a multiple of the vector's size, which lets SSE use it as an operand."""
    alignment = dtype.bytes * lanes if aligned else dtype.bytes
    llvm = pointer.f.builder.load(pointer.ir, align=alignment, typ=llvm_type(dtype, lanes))
    return Value(pointer.f, llvm, dtype, lanes)


def store(pointer: Value, value: Value) -> None:
    pointer.f.builder.store(value.ir, pointer.ir, align=value.dtype.bytes)


def forget_memory(f: Function) -> None:
    """Makes later loads read memory, at no cost of its own.

    Otherwise LLVM reuses the values that were stored, which keeps more of them alive than there are registers.
    """
    f.builder.fence("seq_cst", "singlethread")


def prefetch(pointer: Value, level: int = 1) -> None:
    """Ask for a line in the cache of that level. Any address is allowed."""
    f = pointer.f
    read = f.const(0, S32)
    locality = f.const(4 - level, S32)
    data_cache = f.const(1, S32)
    f.intrinsic("llvm.prefetch.p0", None, 1, pointer, read, locality, data_cache)


def atomic_load(pointer: Value, dtype: DType, ordering: str = "acquire") -> Value:
    llvm = pointer.f.builder.load_atomic(pointer.ir, ordering, dtype.bytes, typ=llvm_type(dtype))
    return Value(pointer.f, llvm, dtype)


def atomic_store(pointer: Value, value: Value) -> None:
    builder = pointer.f.builder  # its own store_atomic refuses an opaque pointer
    builder._insert(ir.instructions.StoreAtomicInstr(builder.block, value.ir, pointer.ir, "release", value.dtype.bytes))


def atomic_update(operation: str, pointer: Value, value: Value, ordering: str = "seq_cst") -> Value:
    """Apply an operation of LLVM's `atomicrmw`, and return the old value."""
    return Value(pointer.f, pointer.f.builder.atomic_rmw(operation, pointer.ir, value.ir, ordering), value.dtype)


def compare_exchange(pointer: Value, expected: Value, new: Numeric) -> Value:
    """Store `new` if the memory holds `expected`, and return the old value."""
    builder = pointer.f.builder
    pair = builder.cmpxchg(pointer.ir, expected.ir, expected.like(new).ir, "seq_cst", "seq_cst")
    return Value(pointer.f, builder.extract_value(pair, 0), expected.dtype)


def first_lanes(f: Function, lanes: int, count: Int) -> Value:
    """A mask of the lanes below `count`."""
    return f.const(range(lanes), S32) < f.value(maximum(minimum(count, lanes), 0)).to(S32)


def _has_masks(f: Function, dtype: DType, lanes: int, count: Int) -> bool:
    """Whether to access the first `count` lanes with a masked instruction.

    With a count known at build time, narrower plain accesses do too. They beat AVX's masks, which are slow, and they
    beat AVX-512's if one access is enough.
    """
    if "avx512bw" in f.target.instructions:
        return lanes > 1 and not (isinstance(count, int) and count.bit_count() == 1)
    return f.target.has("avx") and dtype.bits == 32 and lanes >= 4 and not isinstance(count, int)


@dataclass(frozen=True)
class View:
    """An array without a shape. Strides count elements, and 0 broadcasts. Vectors run along the last axis."""

    pointer: Value
    dtype: DType
    strides: tuple[Int, ...] = (1,)

    def at(self, *index: Int) -> "View":
        """The view that starts at this index and has the same axes. Missing trailing indices are 0."""
        terms = (i * s for i, s in zip(index, self.strides, strict=False) if not (known(i, 0) or known(s, 0)))
        offset: Int = sum(terms)
        return replace(self, pointer=self.pointer + offset * self.dtype.bytes)

    def __getitem__(self, index: Int | Sequence[Int]) -> "View":
        """As NumPy indexes: like `at`, but the indexed axes are dropped."""
        index = index if isinstance(index, Sequence) else (index,)
        return replace(self.at(*index), strides=self.strides[len(index) :])

    @property
    def T(self) -> "View":
        *leading, rows, columns = self.strides
        return replace(self, strides=(*leading, columns, rows))

    def get(self, *index: Int) -> Value:
        return load(self.at(*index).pointer, self.dtype)

    def set(self, index: Int | Sequence[Int], value: Numeric) -> None:
        if isinstance(value, Value) and value.dtype.bits != self.dtype.bits:
            raise TypeError(f"storing {value.dtype} as {self.dtype}")
        store(self[index].pointer, value if isinstance(value, Value) else self.pointer.f.const(value, self.dtype))

    def load(self, lanes: int, count: Int | None = None) -> Value:
        """Load a vector. Lanes from `count` on are not read, and are zero. `count` may be below 0 or above `lanes`.

        A view whose last stride is a plain 0 broadcasts: its one element fills every lane. That element must exist
        unless `count` is a plain int of 0 or less.
        """
        f = self.pointer.f
        stride = self.strides[-1]
        count = lanes if count is None else count
        if isinstance(count, int) and count <= 0:
            return f.const(0, self.dtype, lanes)
        if known(stride, 0):
            return self.get().splat(lanes)
        if known(stride, 1) and isinstance(count, int) and count >= lanes:
            return load(self.pointer, self.dtype, lanes)
        if known(stride, 1) and _has_masks(f, self.dtype, lanes, count):
            zeros = f.const(0, self.dtype, lanes)
            operands = self.pointer, first_lanes(f, lanes, count), zeros
            return f.intrinsic(f"llvm.masked.load.{zeros.suffix}.p0", self.dtype, lanes, *operands)
        if known(stride, 1) and isinstance(count, int):
            return load(self.pointer, self.dtype, count).resize(lanes)
        spaced = View(self.pointer, self.dtype, (stride,))
        if isinstance(count, int) and count >= lanes:
            return concatenate([spaced.get(i) for i in range(lanes)])
        result = f.var(f.const(0, self.dtype, lanes))
        for whole in f.branch(known(stride, 1) and count >= lanes):
            if whole:
                result.value = load(self.pointer, self.dtype, lanes)
                continue
            staged = View(f.stack(lanes * self.dtype.bytes), self.dtype)
            staged.store(result.value)
            for i in f.loop(minimum(count, lanes)):
                staged.set(i, spaced.get(i))
            result.value = staged.load(lanes)
        return result.value

    def store(self, value: Value, count: Int | None = None) -> None:
        """Store a vector. Lanes from `count` on are not written."""
        f = self.pointer.f
        stride = self.strides[-1]
        lanes = value.lanes
        count = lanes if count is None else count
        spaced = View(self.pointer, self.dtype, (stride,))
        if value.dtype != self.dtype:
            raise TypeError(f"storing {value.dtype} as {self.dtype}")
        if isinstance(count, int) and count <= 0:
            return
        if known(stride, 1) and isinstance(count, int) and count >= lanes:
            store(self.pointer, value)
        elif known(stride, 1) and _has_masks(f, self.dtype, lanes, count):
            operands = value, self.pointer, first_lanes(f, lanes, count)
            f.intrinsic(f"llvm.masked.store.{value.suffix}.p0", None, 1, *operands)
        elif known(stride, 1) and isinstance(count, int):
            store(self.pointer, value.resize(count))
        elif isinstance(count, int):
            for i in range(min(count, lanes)):
                spaced.set(i, value.lane(i))
        else:
            for whole in f.branch(known(stride, 1) and count >= lanes):
                if whole:
                    store(self.pointer, value)
                    continue
                staged = View(f.stack(lanes * self.dtype.bytes), self.dtype)
                staged.store(value)
                for lane in f.loop(minimum(count, lanes)):
                    spaced.set(lane, staged.get(lane))
