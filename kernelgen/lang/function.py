"""Modules, functions and control flow.

Control flow is written as Python `for` statements over the generators below. Running a body writes its code, so Python
runs it once for each copy that the kernel needs: once for a loop, twice for `branch`, and not at all for a `when` whose
condition is false at build time. A body must therefore not be left with Python's `break` or `return`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any

from llvmlite import ir

from kernelgen.hardware.dtypes import BOOL, F32, POINTER, S64, DType
from kernelgen.hardware.targets import Target
from kernelgen.lang.numeric import holds, maximum
from kernelgen.lang.value import I32, Bool, Int, Numeric, Value, llvm_constant, llvm_type

CACHE_LINE = 64


def _returning(dtype: DType | None, lanes: int = 1) -> Any:
    return ir.VoidType() if dtype is None else llvm_type(dtype, lanes)


def _spelled(llvm: Any, text: str) -> Any:
    """A vector constant from its text in LLVM's syntax. `ir.Constant` would repeat the text in every lane."""
    result = ir.FormattedConstant(I32, text)
    result.type = llvm
    return result


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.ir = ir.Module("kernelgen")
        self.ir.triple = target.triple
        self._functions: list[Function] = []
        self._tables: dict[tuple[DType, tuple[float, ...]], Any] = {}

    def function(
        self,
        name: str,
        parameters: Sequence[DType],
        returns: DType | None = None,
        *,
        export: bool = False,
        baseline: bool = False,
    ) -> "Function":
        """Add a function, which is never inlined. A `baseline` one runs on every CPU of the target's architecture."""
        signature = ir.FunctionType(_returning(returns), [llvm_type(dtype) for dtype in parameters])
        llvm = ir.Function(self.ir, signature, name if export else self.ir.get_unique_name(name))
        llvm.linkage = "" if export else "internal"
        attributes = ["nounwind", "noinline", '"no-builtins"', '"no-jump-tables"="true"']
        if not baseline:
            bits = 32 * self.target.lanes
            reserved = ("reserve-x18",) if self.target.arch == "aarch64" else ()  # some systems own x18
            features = ",".join(f"+{feature}" for feature in self.target.instructions + reserved)
            attributes += [f'"target-features"="{features}"', f'"prefer-vector-width"="{bits}"']
            attributes += [f'"min-legal-vector-width"="{bits}"']
            # Where a loop lies in a cache line moves its speed by a tenth, so that must not depend on other functions.
            attributes += [f"align {CACHE_LINE}"]
        set.update(llvm.attributes, attributes)  # llvmlite's own `add` refuses string attributes
        self._functions.append(Function(self, llvm, parameters, returns))
        return self._functions[-1]

    def declare(self, name: str, returns: Any, parameters: Sequence[Any]) -> Any:
        return self.ir.globals.get(name) or ir.Function(self.ir, ir.FunctionType(returns, parameters), name)

    def table(self, numbers: tuple[float, ...], dtype: DType) -> Any:
        if (dtype, numbers) not in self._tables:
            array = ir.ArrayType(llvm_type(dtype), len(numbers))
            table = ir.GlobalVariable(self.ir, array, self.ir.get_unique_name("table"))
            table.initializer = ir.Constant(array, [llvm_constant(number, dtype) for number in numbers])
            table.global_constant = True
            table.linkage = "private"
            table.align = CACHE_LINE
            table.type = ir.PointerType()
            self._tables[dtype, numbers] = table
        return self._tables[dtype, numbers]

    def text(self) -> str:
        for function in self._functions:
            function.finish()
        return str(self.ir)


class Var:
    """A value that control flow may change: `total.value += x`. It lives in a register."""

    def __init__(self, initial: Value) -> None:
        self._model = initial
        self._slot = initial.f.alloca(initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        model = self._model
        return Value(model.f, model.f.builder.load(self._slot, typ=model.ir.type), model.dtype, model.lanes)

    @value.setter
    def value(self, value: Numeric) -> None:
        self._model.f.builder.store(self._model.like(value).ir, self._slot)


class Function:
    def __init__(self, module: Module, llvm: Any, parameters: Sequence[DType], returns: DType | None) -> None:
        self.module = module
        self.target = module.target
        self.ir = llvm
        self.returns = returns
        self.args = [Value(self, arg, dtype) for arg, dtype in zip(llvm.args, parameters, strict=True)]
        self._entry = ir.IRBuilder(llvm.append_basic_block("entry"))
        self._start = llvm.append_basic_block("start")
        self.builder = ir.IRBuilder(self._start)

    def finish(self) -> None:
        if self._entry.block.is_terminated:
            return
        self._entry.branch(self._start)
        if self.returns is None:
            self.builder.ret_void()
        else:
            self.builder.unreachable()

    # Values

    def const(self, numbers: float | Sequence[float], dtype: DType = S64, lanes: int = 1) -> Value:
        """A constant with one number in every lane, or with a number for each lane."""
        if isinstance(numbers, Sequence):
            lanes = len(numbers)
            if lanes > 1:
                elements = ", ".join(str(llvm_constant(number, dtype)) for number in numbers)
                return Value(self, _spelled(llvm_type(dtype, lanes), f"<{elements}>"), dtype, lanes)
            numbers = numbers[0]
        scalar = llvm_constant(numbers, dtype)
        llvm = scalar if lanes == 1 else _spelled(llvm_type(dtype, lanes), f"splat ({scalar})")
        return Value(self, llvm, dtype, lanes)

    def value(self, x: Numeric) -> Value:
        """Python's bools, ints and floats become bool, s64 and f32."""
        if isinstance(x, Value):
            return x
        if isinstance(x, bool):
            return self.const(x, BOOL)
        return self.const(x, S64 if isinstance(x, Integral) else F32)

    def var(self, initial: Numeric) -> Var:
        return Var(self.value(initial))

    def alloca(self, llvm: Any, align: int | None = None) -> Any:
        slot = self._entry.alloca(llvm)
        slot.type = ir.PointerType()
        slot.align = align
        return slot

    def stack(self, size: int) -> Value:
        """The address of `size` bytes in this function's stack frame, aligned to a cache line."""
        return Value(self, self.alloca(ir.ArrayType(ir.IntType(8), size), CACHE_LINE), POINTER)

    def table(self, numbers: Iterable[float], dtype: DType) -> Value:
        """The address of constant data."""
        return Value(self, self.module.table(tuple(numbers), dtype), POINTER)

    def address(self, function: "Function") -> Value:
        return Value(self, ir.FormattedConstant(ir.PointerType(), function.ir.get_reference()), POINTER)

    # Calls

    def call(self, function: "Function", *args: Numeric) -> Value:
        values = [
            x if isinstance(x, Value) else self.const(x, p.dtype) for x, p in zip(args, function.args, strict=True)
        ]
        return Value(self, self.builder.call(function.ir, [x.ir for x in values]), function.returns or BOOL)

    def call_pointer(self, pointer: Value, returns: DType | None, *args: Numeric) -> Value:
        values = [self.value(x).ir for x in args]
        callee = ir.FormattedConstant(ir.PointerType(), pointer.ir.get_reference())
        callee.function_type = ir.FunctionType(_returning(returns), [x.type for x in values])
        return Value(self, self.builder.call(callee, values), returns or BOOL)

    def intrinsic(self, name: str, returns: DType | None, lanes: int, *args: Value) -> Value:
        callee = self.module.declare(name, _returning(returns, lanes), [x.ir.type for x in args])
        return Value(self, self.builder.call(callee, [x.ir for x in args]), returns or BOOL, lanes)

    def asm(self, text: str, constraints: str, returns: Sequence[DType], *args: Value) -> list[Value]:
        """Writes inline PTX, with a scalar result for each type in `returns`. On a CPU, use `system.py`."""
        values = [x.ir for x in args]
        types = [llvm_type(dtype) for dtype in returns]
        match types:
            case []:
                result = ir.VoidType()
            case [only]:
                result = only
            case _:
                result = ir.LiteralStructType(types)
        signature = ir.FunctionType(result, [x.type for x in values])
        call = self.builder.asm(signature, text.replace("\n", r"\0A"), constraints, values, side_effect=True)
        parts = [call] if len(types) == 1 else [self.builder.extract_value(call, i) for i in range(len(types))]
        return [Value(self, part, dtype) for part, dtype in zip(parts, returns, strict=True)]

    def tied(self, vectors: Sequence[Value]) -> list[Value]:
        """Passes x86 vector registers through one empty piece of assembly, for which LLVM needs no assembler."""
        types = [x.ir.type for x in vectors]
        constraints = ",".join([*("=x" for _ in vectors), *map(str, range(len(vectors)))])
        signature = ir.FunctionType(ir.LiteralStructType(types), types)
        call = self.builder.asm(signature, "", constraints, [x.ir for x in vectors], side_effect=False)
        return [Value(self, self.builder.extract_value(call, i), x.dtype, x.lanes) for i, x in enumerate(vectors)]

    def ret(self, value: Numeric | None = None) -> None:
        if self.returns is None or value is None:
            self.builder.ret_void()
        else:
            self.builder.ret((value if isinstance(value, Value) else self.const(value, self.returns)).ir)
        self.builder.position_at_end(self._block("unreachable"))

    def ret_if(self, condition: Bool, value: Numeric) -> None:
        for _ in self.when(condition):
            self.ret(value)

    # Control flow

    def _block(self, name: str) -> Any:
        return self.ir.append_basic_block(name)

    def _continue_at(self, block: Any) -> None:
        self.builder.branch(block)
        self.builder.position_at_end(block)

    def loop(self, start: Int, stop: Int | None = None, step: Int = 1, *, unroll: int = 1) -> Iterator[Int]:
        """`range` in the generated code, with a positive step. Python's own `range` writes the body once per index.

        `unroll` copies of the body go into each turn of the loop, and the indices left over follow it.
        """
        if isinstance(step, int) and step <= 0:
            raise ValueError(f"a loop's step must be positive, not {step}")
        if stop is None:
            start, stop = 0, start
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
            steps = range(start, stop, step)
            looped = len(steps) // unroll * unroll if len(steps) >= 2 * unroll else 0
            if looped:
                for index in self._loop(start, start + looped * step, unroll * step):
                    yield from (index + i * step for i in range(unroll))
            yield from steps[looped:]
            return
        if unroll > 1:
            rest = self.var(start)
            for index in self._loop(start, stop - (unroll - 1) * step, unroll * step):
                yield from (index + i * step for i in range(unroll))
                rest.value = index + unroll * step
            start = rest.value
        yield from self._loop(start, stop, step)

    def _loop(self, start: Int, stop: Int, step: Int) -> Iterator[Value]:
        first = self.value(start)
        before = self.builder.block
        body, after = self._block("loop"), self._block("loop.end")
        self.builder.cbranch((first < stop).ir, body, after)
        self.builder.position_at_end(body)
        index = Value(self, self.builder.phi(first.ir.type), first.dtype)
        index.ir.add_incoming(first.ir, before)
        yield index
        following = Value(self, self.builder.add(index.ir, index.like(step).ir, flags=["nsw"]), index.dtype)
        index.ir.add_incoming(following.ir, self.builder.block)
        self.builder.cbranch((following < stop).ir, body, after)
        self.builder.position_at_end(after)

    def pieces(self, start: Int, stop: Int, size: int, rests: Iterable[int] | None = None) -> Iterator[tuple[Int, Int]]:
        """The first index and the length of each piece of a range: a loop over whole pieces, then the rest.

        `rests` lists the lengths that the rest can have. The body is then written once for each, and gets it as an int.
        """
        rest = maximum(stop - start, 0) % size
        for index in self.loop(start, stop - rest, size):
            yield index, size
        cases = None if rests is None else [length for length in rests if length]
        for _ in self.when(cases != [] and rest > 0):
            for length in [rest] if cases is None else self.switch(rest, cases):
                yield stop - rest, length

    def repeat(self, condition: Callable[[], Bool] = lambda: True) -> Iterator[Callable[[Bool], None]]:
        """`while`. The body gets a function that leaves the loop if its argument holds."""
        test, after = self._block("while"), self._block("while.end")

        def leave_if(done: Bool) -> None:
            rest = self._block("while.body")
            self.builder.cbranch(self.value(done).ir, after, rest)
            self.builder.position_at_end(rest)

        self._continue_at(test)
        leave_if(~self.value(condition()))
        yield leave_if
        self.builder.branch(test)
        self.builder.position_at_end(after)

    def branch(self, condition: Bool) -> Iterator[bool]:
        """`if` and `else`: the body runs for each truth value that the condition can have."""
        if not isinstance(condition, Value):
            yield holds(condition)
            return
        yes, no, after = self._block("then"), self._block("else"), self._block("endif")
        self.builder.cbranch(condition.ir, yes, no)
        for taken, block in ((True, yes), (False, no)):
            self.builder.position_at_end(block)
            yield taken
            self.builder.branch(after)
        self.builder.position_at_end(after)

    def when(self, condition: Bool) -> Iterator[None]:
        """`if`: the body runs where the condition holds."""
        return (None for taken in self.branch(condition) if taken)

    def switch(self, value: Int, cases: Iterable[int]) -> Iterator[int]:
        """The body runs for each case. The value must be one of them."""
        if isinstance(value, int):
            yield value
            return
        *others, last = cases
        if not others:
            yield last
            return
        blocks = {case: self._block("case") for case in (*others, last)}
        after = self._block("switch.end")
        switch = self.builder.switch(value.ir, blocks[last])
        for case in others:
            switch.add_case(value.like(case).ir, blocks[case])
        for case, block in blocks.items():
            self.builder.position_at_end(block)
            yield case
            self.builder.branch(after)
        self.builder.position_at_end(after)
