"""Loads and stores: whole and partial vectors, atomics, and views with strides."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernelgen.hardware.dtypes import S32, DType
from kernelgen.lang.function import Function
from kernelgen.lang.lanes import concatenate
from kernelgen.lang.numeric import known, maximum, minimum
from kernelgen.lang.spelling import llvm_type
from kernelgen.lang.value import Int, Numeric, Value


def load(pointer: Value, dtype: DType, lanes: int = 1, *, aligned: bool = False) -> Value:
    """`aligned` promises a multiple of the vector's size, which lets SSE use it as an operand."""
    alignment = dtype.bytes * lanes if aligned else dtype.bytes
    kind = llvm_type(dtype, lanes)
    loaded = pointer.f.builder.read(kind, f"load {kind}, ptr {pointer.ir.name}, align {alignment}")
    return Value(pointer.f, loaded, dtype, lanes)


def load_constant(pointer: Value, dtype: DType) -> Value:
    """Loads memory that exists and stays the same while the function runs. That is done once, outside loops."""
    kind, address = llvm_type(dtype), pointer.ir
    text = f"load {kind}, ptr {address.name}, align {dtype.bytes}"
    return Value(pointer.f, pointer.f.builder.pure(kind, text, address.level), dtype)


def store(pointer: Value, value: Value) -> None:
    pointer.f.builder.effect("void", f"store {value.ir}, ptr {pointer.ir.name}, align {value.dtype.bytes}")


def forget_memory(f: Function) -> None:
    """Makes later loads read memory, at no cost of its own.

    Otherwise LLVM reuses the values that were stored, which keeps more of them alive than there are registers.
    """
    f.builder.effect("void", 'fence syncscope("singlethread") seq_cst')


def prefetch(pointer: Value, level: int = 1) -> None:
    """Ask for a line in the cache of that level. Any address is allowed."""
    f = pointer.f
    f.module.declare("llvm.prefetch.p0", "void", ["ptr", "i32", "i32", "i32"])
    read, locality, data_cache = 0, 4 - level, 1
    f.builder.effect("void", f"call void @llvm.prefetch.p0({pointer.ir}, i32 {read}, i32 {locality}, i32 {data_cache})")


def atomic_load(pointer: Value, dtype: DType, ordering: str = "acquire") -> Value:
    kind = llvm_type(dtype)
    loaded = pointer.f.builder.effect(kind, f"load atomic {kind}, {pointer.ir} {ordering}, align {dtype.bytes}")
    return Value(pointer.f, loaded, dtype)


def atomic_store(pointer: Value, value: Value) -> None:
    pointer.f.builder.effect("void", f"store atomic {value.ir}, {pointer.ir} release, align {value.dtype.bytes}")


def atomic_update(operation: str, pointer: Value, value: Value, ordering: str = "seq_cst") -> Value:
    """Apply an operation of LLVM's `atomicrmw`, and return the old value."""
    x = value.ir
    old = pointer.f.builder.effect(x.type, f"atomicrmw {operation} {pointer.ir}, {x} {ordering}")
    return Value(pointer.f, old, value.dtype)


def compare_exchange(pointer: Value, expected: Value, new: Numeric) -> Value:
    """Store `new` if the memory holds `expected`, and return the old value."""
    builder, x = pointer.f.builder, expected.ir
    pair = builder.effect(f"{{{x.type}, i1}}", f"cmpxchg {pointer.ir}, {x}, {expected.like(new).ir} seq_cst seq_cst")
    return Value(pointer.f, builder.extract(pair, 0, x.type), expected.dtype)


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
        return View(self._address(index), self.dtype, self.strides)

    def _address(self, index: Sequence[Int]) -> Value:
        offset: Int = 0
        for i, stride in zip(index, self.strides, strict=False):
            if not (known(i, 0) or known(stride, 0)):
                offset += i * stride
        return self.pointer + offset * self.dtype.bytes

    def __getitem__(self, index: Int | Sequence[Int]) -> "View":
        """As NumPy indexes: like `at`, but the indexed axes are dropped."""
        index = (index,) if isinstance(index, int | Value) or not isinstance(index, Sequence) else index
        return View(self._address(index), self.dtype, self.strides[len(index) :])

    @property
    def T(self) -> "View":
        *leading, rows, columns = self.strides
        return replace(self, strides=(*leading, columns, rows))

    def get(self, *index: Int) -> Value:
        return load(self._address(index), self.dtype)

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
