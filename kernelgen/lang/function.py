"""Modules, functions and control flow.

Control flow is written as Python `for` statements over the generators below. Running a body writes its code, so Python
runs it once for each copy that the kernel needs: once for a loop, twice for `branch`, and not at all for a `when` whose
condition is false at build time. A body must therefore not be left with Python's `break` or `return`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Integral
from typing import TypeVar

from kernelgen.hardware.dtypes import BOOL, F32, POINTER, S64, DType
from kernelgen.hardware.targets import Target
from kernelgen.lang.bounds import ANY_S64, Bounds
from kernelgen.lang.builder import BasicBlock, IrBuilder, IrValue
from kernelgen.lang.numeric import holds, known, maximum
from kernelgen.lang.spelling import llvm_number, llvm_type
from kernelgen.lang.sums import OPAQUE, LazySum
from kernelgen.lang.value import Bool, Int, Numeric, Value

CACHE_LINE = 64
T = TypeVar("T")


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.symbols: dict[str, str | Function] = {}  # each with its text, unless it is still being written
        self._tables: dict[str, IrValue] = {}
        self.declare(OPAQUE, "ptr", ["ptr"])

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
        f = Function(self, name if export else self._unused(name), parameters, returns)
        f.linkage = "external" if export else "internal"
        if not baseline:
            bits = 32 * self.target.lanes
            reserved = ("reserve-x18",) if self.target.arch == "aarch64" else ()  # some systems own x18
            # Otherwise LLVM shortens an unrolled tile's chains by splitting vpdpwssd into vpmaddwd and vpaddd.
            tuning = ("fast-dpwssd",) if {"avxvnni", "avx512vnni"} & set(self.target.instructions) else ()
            features = ",".join(f"+{feature}" for feature in self.target.instructions + reserved + tuning)
            f.attributes += [f'"target-features"="{features}"', f'"prefer-vector-width"="{bits}"']
            f.attributes += [f'"min-legal-vector-width"="{bits}"']
            # Where a loop lies in a cache line moves its speed by a tenth, so that must not depend on other functions.
            f.attributes += [f"align {CACHE_LINE}"]
        if self.symbols.setdefault(f.name, f) is not f:
            raise ValueError(f"the module has a {name} already")
        return f

    def _unused(self, name: str) -> str:
        return f"{name}.{len(self.symbols)}" if name in self.symbols else name

    def declare(self, name: str, returns: str, parameters: Iterable[str]) -> None:
        if name not in self.symbols:
            self.symbols[name] = f'declare {returns} @"{name}"({", ".join(parameters)})'

    def data(self, name: str, definition: str) -> IrValue:
        """Adds private data, and gives its address."""
        name = self._unused(name)
        self.symbols[name] = f'@"{name}" = private {definition}'
        return IrValue("ptr", f'@"{name}"')

    def table(self, numbers: Sequence[float], dtype: DType) -> IrValue:
        array = f"[{len(numbers)} x {llvm_type(dtype)}] [{_elements(numbers, dtype)}]"
        if array not in self._tables:
            self._tables[array] = self.data("table", f"constant {array}, align {CACHE_LINE}")
        return self._tables[array]

    def text(self) -> str:
        symbols = (x if isinstance(x, str) else x.text() for x in self.symbols.values())
        return "\n".join([f'target triple = "{self.target.triple}"', *symbols, ""])


def _elements(numbers: Iterable[float], dtype: DType) -> str:
    return ", ".join(f"{llvm_type(dtype)} {llvm_number(number, dtype)}" for number in numbers)


class Var:
    """A value that control flow may change: `total.value += x`. It lives in a register.

    It is written as a slot of the stack, which LLVM removes. Only what crosses control flow goes through that slot.
    """

    def __init__(self, initial: Value) -> None:
        self._builder = initial.f.builder
        self._type = llvm_type(initial.dtype, initial.lanes)
        self._slot = self._builder.alloca(self._type)
        self._last_store: tuple[BasicBlock, int] | None = None  # with its place among the block's lines
        self._remember(initial)
        self.value = initial

    def _remember(self, value: Value) -> None:
        self._latest = value
        self._scope = self._builder.scope
        self._level = self._builder.level

    @property
    def value(self) -> Value:
        builder, latest = self._builder, self._latest
        if not (self._scope.is_open and self._level == builder.level):
            loaded = builder.here(self._type, f"load {self._type}, ptr {self._slot.name}")
            self._remember(Value(latest.f, loaded, latest.dtype, latest.lanes))
        return self._latest

    @value.setter
    def value(self, value: Numeric) -> None:
        self._remember(self._latest.like(value))
        x, block = self._latest.ir, self._builder.block
        if self._last_store and self._last_store[0] is block:
            block.lines[self._last_store[1]] = ""
        self._last_store = block, len(block.lines)
        block.lines.append(f"store {x.type} {x.name}, ptr {self._slot.name}")


class Function:
    def __init__(self, module: Module, name: str, parameters: Sequence[DType], returns: DType | None) -> None:
        self.module = module
        self.target = module.target
        self.name = name
        self.returns = returns
        self.builder = IrBuilder(rearranges=not module.target.is_gpu)  # a GPU's kernels have no register to spare
        self.args = [Value(self, IrValue(llvm_type(dtype), self.builder.name()), dtype) for dtype in parameters]
        self.linkage = "internal"  # with the calling convention, if that is not C's
        self.parameter_types = [llvm_type(dtype) for dtype in parameters]  # with any attributes
        self.attributes = ["nounwind", "noinline", '"no-builtins"', '"no-jump-tables"="true"']

    def text(self) -> str:
        if self.returns is None:
            self.builder.block.last_line = "ret void"
        parameters = ", ".join(f"{kind} {x.ir.name}" for kind, x in zip(self.parameter_types, self.args, strict=True))
        head = f'define {self.linkage} {llvm_type(self.returns)} @"{self.name}"({parameters})'
        return "\n".join([f"{head} {' '.join(self.attributes)} {{", *map(BasicBlock.text, self.builder.blocks), "}"])

    # Values

    def const(self, numbers: float | Sequence[float], dtype: DType = S64, lanes: int = 1) -> Value:
        """A constant with one number in every lane, or with a number for each lane."""
        if type(numbers) is int and dtype is S64 and lanes == 1:
            return Value(self, LazySum(numbers), S64)
        if not isinstance(numbers, int | float) and isinstance(numbers, Sequence):
            lanes = len(numbers)
            if lanes > 1:
                return Value(self, IrValue(llvm_type(dtype, lanes), f"<{_elements(numbers, dtype)}>"), dtype, lanes)
            numbers = numbers[0]
        spelled = llvm_number(numbers, dtype)
        if dtype is S64:
            return Value(self, LazySum(int(spelled)), S64).splat(lanes)
        bounds = (int(numbers) % 2,) * 2 if dtype is BOOL else ANY_S64
        return Value(self, IrValue(llvm_type(dtype), spelled, bounds=bounds), dtype).splat(lanes)

    def value(self, x: Numeric) -> Value:
        """Python's bools, ints and floats become bool, s64 and f32."""
        if isinstance(x, Value):
            return x
        if isinstance(x, bool):
            return self.const(x, BOOL)
        return self.const(x, S64 if isinstance(x, int | Integral) else F32)

    def var(self, initial: Numeric) -> Var:
        return Var(self.value(initial))

    def stack(self, size: int) -> Value:
        """The address of `size` bytes in this function's stack frame, aligned to a cache line."""
        return Value(self, self.builder.alloca(f"[{size} x i8], align {CACHE_LINE}"), POINTER)

    def table(self, numbers: Iterable[float], dtype: DType) -> Value:
        """The address of constant data."""
        return Value(self, self.module.table(tuple(numbers), dtype), POINTER)

    def address(self, function: "Function") -> Value:
        return Value(self, IrValue("ptr", f'@"{function.name}"'), POINTER)

    # Calls

    def call(self, function: "Function", *args: Numeric) -> Value:
        values = [
            x if isinstance(x, Value) else self.const(x, p.dtype) for x, p in zip(args, function.args, strict=True)
        ]
        return self.call_pointer(self.address(function), function.returns, *values)

    def call_pointer(self, pointer: Value, returns: DType | None, *args: Numeric) -> Value:
        kind = llvm_type(returns)
        text = f"call {kind} {pointer.ir.name}({_listed([self.value(x).ir for x in args])})"
        return Value(self, self.builder.effect(kind, text), returns or BOOL)

    def intrinsic(self, name: str, returns: DType | None, lanes: int, *args: Value) -> Value:
        """One that maps numbers to a result is taken to do nothing else."""
        kind, operands = llvm_type(returns, lanes), [x.ir for x in args]
        if returns and args and all(x.dtype is not POINTER for x in args):
            return Value(self, self.call_intrinsic(name, kind, operands), returns, lanes)
        return Value(self, self.builder.effect(kind, self.intrinsic_text(name, kind, operands)), returns or BOOL, lanes)

    def call_intrinsic(self, name: str, kind: str, operands: Sequence[IrValue], bounds: Bounds = ANY_S64) -> IrValue:
        """Calls a pure intrinsic."""
        level = max([x.level for x in operands])
        return self.builder.pure(kind, self.intrinsic_text(name, kind, operands), level, bounds)

    def intrinsic_text(self, name: str, kind: str, operands: Sequence[IrValue]) -> str:
        if name not in self.module.symbols:
            self.module.declare(name, kind, [x.type for x in operands])
        return f'call {kind} @"{name}"({_listed(operands)})'

    def asm(self, text: str, constraints: str, returns: Sequence[DType], *args: Value) -> list[Value]:
        """Writes inline PTX, with a scalar result for each type in `returns`. On a CPU, use `system.py`."""
        text = text.replace("\n", r"\0A")
        parts = self._asm(f'sideeffect "{text}", "{constraints}"', list(map(llvm_type, returns)), args)
        return [Value(self, part, dtype) for part, dtype in zip(parts, returns, strict=True)]

    def tied(self, vectors: Sequence[Value]) -> list[Value]:
        """Passes x86 vector registers through one empty piece of assembly, for which LLVM needs no assembler."""
        constraints = ",".join([*("=x" for _ in vectors), *map(str, range(len(vectors)))])
        parts = self._asm(f'"", "{constraints}"', [x.ir.type for x in vectors], vectors)
        return [Value(self, part, x.dtype, x.lanes) for part, x in zip(parts, vectors, strict=True)]

    def _asm(self, piece: str, types: Sequence[str], args: Sequence[Value]) -> list[IrValue]:
        kind = f"{{{', '.join(types)}}}" if len(types) > 1 else "".join(types) or "void"
        result = self.builder.effect(kind, f"call {kind} asm {piece}({_listed([x.ir for x in args])})")
        return [result] if len(types) == 1 else [self.builder.extract(result, *each) for each in enumerate(types)]

    def ret(self, value: Numeric | None = None) -> None:
        text = "ret void"
        if self.returns is not None and value is not None:
            text = f"ret {(value if isinstance(value, Value) else self.const(value, self.returns)).ir}"
        self.builder.end_block(text, self.builder.new_block("unreachable"))

    def ret_if(self, condition: Bool, value: Numeric) -> None:
        for _ in self.when(condition):
            self.ret(value)

    # Control flow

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
        builder = self.builder
        first = self.value(start)
        end = first.like(stop)
        length = (end - first).number if first.is_size else None
        if length is not None and isinstance(step, int) and length <= step:
            yield from [first] if length > 0 else []
            return
        for _ in self.when(length is not None or first < end):
            initial = first.ir
            before, body, after = builder.block, builder.new_block("loop"), builder.new_block("loop.end")
            builder.open_loop(body)
            counter = builder.here(initial.type, "")  # a phi, whose text follows once the body has ended
            if first.is_size:
                counter.bounds = first.bounds[0], max(end.bounds[1] - 1, first.bounds[0] + 1)
            index = Value(self, counter, first.dtype)
            yield index
            added = builder.here(counter.type, f"add nsw {counter}, {index.like(step).ir.name}")
            following = Value(self, added, first.dtype)
            goes_on = (following.ne(end) if known(step, 1) else following < end).ir  # `!=` can count to zero
            body.lines[0] += f"phi {counter.type} [{initial.name}, %{before.label}], "
            body.lines[0] += f"[{added.name}, %{builder.block.label}]"
            builder.fork(goes_on, body, after, after)
            builder.close_loop()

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
        builder = self.builder
        test, after = builder.new_block("while"), builder.new_block("while.end")

        def leave_if(done: Bool) -> None:
            rest = builder.new_block("while.body")
            builder.fork(self.value(done).ir, after, rest, rest)

        builder.open_loop(test)
        leave_if(~self.value(condition()))
        yield leave_if
        builder.jump(test, after)
        builder.close_loop()

    def branch(self, condition: Bool) -> Iterator[bool]:
        """`if` and `else`: the body runs for each truth value that the condition can have."""
        if not isinstance(condition, Value):
            yield holds(condition)
        elif condition.number is not None:
            yield bool(condition.number)
        else:
            yes, no = self.builder.new_block("then"), self.builder.new_block("else")
            self.builder.fork(condition.ir, yes, no, yes)
            yield from self._ways({True: yes, False: no})

    def _ways(self, blocks: dict[T, BasicBlock]) -> Iterator[T]:
        """Writes the body into each of the blocks, and joins them."""
        after = self.builder.new_block("join")
        for case, block in blocks.items():
            self.builder.block = block
            self.builder.open_scope()
            yield case
            self.builder.close_scope()
            self.builder.jump(after, after)

    def when(self, condition: Bool) -> Iterator[None]:
        """`if`: the body runs where the condition holds."""
        return (None for taken in self.branch(condition) if taken)

    def switch(self, value: Int, cases: Iterable[int]) -> Iterator[int]:
        """The body runs for each case. The value must be one of them."""
        if isinstance(value, int):
            yield value
            return
        *others, last = cases
        if not others or value.number is not None:
            yield value.number if value.number in others else last
            return
        blocks = {case: self.builder.new_block("case") for case in (*others, last)}
        table = " ".join(f"{value.like(case).ir}, label %{blocks[case].label}" for case in others)
        self.builder.end_block(f"switch {value.ir}, label %{blocks[last].label} [{table}]", blocks[last])
        yield from self._ways(blocks)


def _listed(operands: Iterable[IrValue]) -> str:
    return ", ".join([f"{x.type} {x.name}" for x in operands])
