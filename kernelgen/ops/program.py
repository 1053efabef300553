"""What every CPU op has in common: the argument block, and the entry points of the C ABI."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from kernelgen.config.base import OpConfig
from kernelgen.config.signature import Signature
from kernelgen.hardware.dtypes import DTYPES, POINTER, S32, S64, DType
from kernelgen.hardware.targets import Target
from kernelgen.ir import algebra
from kernelgen.lang import (
    CACHE_LINE,
    Bool,
    Function,
    Int,
    Module,
    Numeric,
    Value,
    View,
    equal,
    load_constant,
    maximum,
    minimum,
    round_up,
    select,
)
from kernelgen.ops import supported

C = TypeVar("C", bound=OpConfig)
S = TypeVar("S")
LARGEST_SIZE = 2**56  # no count of elements or tasks reaches it, so sums of such counts do not wrap


def _product_of_sizes(a: Int, b: Int) -> Int:
    """Keeps the knowledge that the product is not negative, which shortens a later division."""
    product = a * b
    if isinstance(product, Value):
        lows = [x.bounds[0] if isinstance(x, Value) else x for x in (a, b)]
        if min(lows) >= 0:
            return product.within(min(math.prod(lows), 1), LARGEST_SIZE)
    return product


_SIZE_OPERATORS = {**algebra.OPERATORS, "*": _product_of_sizes, "min": minimum, "max": maximum}


@dataclass(frozen=True)
class Arguments:
    """The argument block, seen from one function."""

    block: Value
    signature: Signature
    subroutines: dict[Hashable, Function] = field(default_factory=dict)  # of the whole module
    _evaluated: dict[algebra.Size, Value] = field(default_factory=dict, init=False, compare=False)

    @property
    def f(self) -> Function:
        return self.block.f

    def _slot(self, index: int, dtype: DType) -> Value:
        return load_constant(self.block + 8 * index, dtype)

    def size(self, name: str, fixed: int | None = None) -> Int:
        """A size from the block, or `fixed` if the config gives it."""
        return self._slot(self.signature.sizes[name], S64) if fixed is None else fixed

    def stride(self, stride: algebra.Size) -> Int:
        """Unlike other sizes, it may be negative."""
        return algebra.evaluate(stride, self.size, _SIZE_OPERATORS)

    def evaluate(self, size: algebra.Size) -> Int:
        if isinstance(size, int):
            return size
        value = self._evaluated.get(size)
        if value is None or not value.is_in_scope:
            value = self._evaluated[size] = self.f.value(algebra.evaluate(size, self._natural, _SIZE_OPERATORS))
        return value

    def _natural(self, name: str) -> Int:
        return self.f.value(self.size(name)).within(0, LARGEST_SIZE)

    def pointer(self, name: str) -> Value:
        return self._slot(self.signature.slots[name], POINTER)

    @property
    def packed(self) -> Value:
        return self._slot(self.signature.packed_slot, POINTER)

    def view(self, name: str) -> View:
        """An argument with its axes as they are stored."""
        argument = self.signature[name]
        slot = self.signature.slots[name]
        strides: list[Int] = [1] if argument.shape else []
        for axis, size in reversed(list(enumerate(argument.shape))[1:]):
            dense = strides[0] * (self.size(size) if isinstance(size, str) else size)
            strides.insert(0, self._slot(slot + axis, S64) if argument.strided else dense)
        return View(self.pointer(name), DTYPES[argument.dtype], tuple(strides))

    def call(self, body: Callable[..., None], *parameters: Numeric | View | tuple[Any, ...] | None) -> None:
        """Runs `body(args, *parameters)` in a function of its own.

        A number arrives as a value, unless it is part of a view or a tuple, which keep all that is known at build
        time. Calls share the function only if that, the body and the values' types are all equal. So pass a method or
        a module's function: a closure is a new body each time.
        """
        given = tuple(self.f.value(x) if isinstance(x, int | float) else x for x in parameters)
        places: dict[Value, int] = {}  # of each distinct value among the function's parameters, after the block
        pattern = _map_values(given, lambda x: (places.setdefault(x, len(places) + 1), x.dtype))
        key = body, pattern
        if key not in self.subroutines:
            types = [POINTER, *(x.dtype for x in places)]
            g = self.subroutines[key] = self.f.module.function(body.__name__.strip("_<>"), types)
            body(replace(self, block=g.args[0]), *_map_values(given, lambda x: g.args[places[x]]))
        self.f.call(self.subroutines[key], self.block, *places)


def _map_values(x: Any, change: Callable[[Value], Any]) -> Any:
    """Copies a value, a view or a tuple of any depth, with each value in it changed."""
    if isinstance(x, Value):
        return change(x)
    if isinstance(x, View):
        return View(change(x.pointer), x.dtype, _map_values(x.strides, change))
    if isinstance(x, tuple):
        parts = [_map_values(part, change) for part in x]
        return x._make(parts) if hasattr(x, "_make") else tuple(parts)
    return x


@dataclass(frozen=True)
class CallPlan:
    work: Int  # about the cycles that one thread would take
    phases: Int = 1
    shared_bytes: Int = 0
    thread_bytes: Int = 0


class CpuOp(ABC, Generic[C, S]):
    """An op. Each method writes the body of the entry point of its name into `args.f`."""

    packed_format: str | None = None  # the name of the format that `pack` writes
    multiplies: str | None = None  # the type that `precision` has a float src rounded to
    packed_bytes: int = 0  # its size, unless that depends on the call

    def __init__(self, config: C, target: Target, schedule: S) -> None:
        self.config, self.target, self.schedule = config, target, schedule

    def packed_size(self, args: Arguments) -> Int:
        return self.packed_bytes

    def pack(self, args: Arguments, packed: Value) -> None:
        """Copies all that is needed of the const arguments: `run` must not read them."""
        return

    def faults(self, args: Arguments) -> Iterator[tuple[str, Bool]]:
        """Yields arguments' names, each with a condition under which its values are out of range."""
        yield from ()

    @abstractmethod
    def plan(self, args: Arguments) -> CallPlan: ...

    def work(self, args: Arguments, phase: Value) -> Int:
        """One phase's part of the plan's work. An op whose phases differ says how."""
        plan = self.plan(args)
        return plan.work // maximum(plan.phases, 1)

    @abstractmethod
    def tasks(self, args: Arguments, phase: Value) -> Int: ...

    @abstractmethod
    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        """Runs a phase's tasks from `begin` up to `end`, of which there is at least one."""

    def generate(self, prefix: str, in_model: bool = False) -> str:
        """A kernel that is `in_model` lacks the entries that a model never calls, as each takes time to build."""
        module = Module(self.target.machine)
        if not in_model:
            supported.define_test(module, f"{prefix}_supported", module.target, export=True)
        signature = self.config.signature()
        seen_from = partial(Arguments, signature=signature, subroutines={})

        if not in_model or any(argument.role == "const" for argument in signature.arguments):
            f = module.function(f"{prefix}_packed_size", [POINTER], S64, export=True)
            f.ret(self.packed_size(seen_from(f.args[0])))

            f = module.function(f"{prefix}_pack", [POINTER, POINTER], export=True)
            self.pack(seen_from(f.args[0]), f.args[1])
        if self.target.packs_on:
            return module.text()

        f = plan = module.function(f"{prefix}_plan", [POINTER, POINTER], S32, export=True)
        phases = self._write_plan(seen_from(f.args[0]), View(f.args[1], S64))

        f = tasks = module.function(f"{prefix}_tasks", [POINTER, S64], S64, export=True)
        f.ret(self.tasks(seen_from(f.args[0]), f.args[1]))

        f = module.function(f"{prefix}_work", [POINTER, S64], S64, export=True)
        f.ret(self.work(seen_from(f.args[0]), f.args[1]))

        f = run = module.function(f"{prefix}_run", [POINTER, S64, S64, S64, POINTER, POINTER], export=True)
        for _ in f.when(f.args[2] < f.args[3]):
            block, *numbers, shared, local = f.args
            phase, begin, end = (number.within(0, LARGEST_SIZE) for number in numbers)
            self.run(seen_from(block), phase, begin, end, shared, local)

        f = module.function(f"{prefix}_call", [POINTER, POINTER], export=True)
        block, scratch = f.args
        planned = View(f.stack(32), S64)
        for _ in f.when(f.call(plan, block, planned.pointer).eq(0)):
            for number in f.loop(phases if isinstance(phases, int) else planned.get(0)):
                f.call(run, block, number, 0, f.call(tasks, block, number), scratch, scratch + planned.get(1))
        return module.text()

    def _write_plan(self, args: Arguments, result: View) -> Int:
        """Returns the number of phases."""
        names = list(args.signature.slots)
        for faults in (_wrong_sizes(args), self.faults(args)):
            for name, fault in faults:
                for _ in args.f.when(fault):
                    args.f.ret(1 + names.index(name))
        plan = self.plan(args)
        scratch = (round_up(size, CACHE_LINE) for size in (plan.shared_bytes, plan.thread_bytes))
        for index, number in enumerate((plan.phases, *scratch, plan.work)):
            result.set(index, number)
        args.f.ret(0)
        return plan.phases


class Either(CpuOp[C, S], ABC):
    """A kernel that holds two programs for one config, and picks one of them in each call."""

    @abstractmethod
    def chosen(self, args: Arguments) -> Iterator[CpuOp[C, Any]]:
        """Writes a branch, and yields the program of each side."""

    def of_chosen(self, args: Arguments, number: Callable[[CpuOp[C, Any]], Int]) -> Value:
        result = args.f.var(0)
        for program in self.chosen(args):
            result.value = number(program)
        return result.value

    def tasks(self, args: Arguments, phase: Value) -> Int:
        return self.of_chosen(args, lambda program: program.tasks(args, phase))

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        for program in self.chosen(args):
            program.run(args, phase, begin, end, shared, local)


def consecutive_tasks(begin: Value, end: Value, counts: Sequence[Int]) -> Iterator[tuple[list[Int], Int]]:
    """Visits a range of a row-major grid of tasks, a row at a time. Yields the first task's index, and their number."""
    f = begin.f
    task = f.var(begin)
    for _ in f.repeat(lambda: task.value < end):
        rest: Int = task.value
        index: list[Int] = []
        for each in reversed(counts[1:]):
            index.insert(0, rest % maximum(each, 1))
            rest //= maximum(each, 1)
        index.insert(0, rest)
        length = minimum(end - task.value, counts[-1] - index[-1])
        task.value += length
        yield index, length


class Stretch(NamedTuple):
    """Consecutive tasks that differ only in their slice, and so can run as one."""

    task: Value  # the first
    outer: Int
    band: Int
    inner: Int
    first: Int  # slice, within the band
    length: Int  # in slices


def merged_tasks(begin: Value, end: Value, slices: Int, band: Int, inners: Int) -> Iterator[Stretch]:
    """Visits a range of tasks that are numbered by an outer index, a band of slices, an inner index and a slice.

    Each outer index has so many `slices`, in bands of `band`, of which the last may be shorter. A band is the size that
    runs best, and slices let many threads divide it.
    """
    f = begin.f
    outermost, rest = _quotient_and_rest(begin, slices * inners)
    first_band, rest = _quotient_and_rest(rest, band * inners)
    within = _quotient_and_rest(rest, minimum(band, slices - first_band * band))
    task, outer, number, inner, first = map(f.var, (begin, outermost, first_band, *within))
    for _ in f.repeat(lambda: task.value < end):
        left = slices - number.value * band
        length = minimum(end - task.value, minimum(band, left) - first.value)
        yield Stretch(task.value, outer.value, number.value, inner.value, first.value, length)
        task.value += length
        first.value = 0
        inner.value += 1
        for _ in f.when(inner.value >= inners):
            inner.value = 0
            number.value = select(left > band, number.value + 1, 0)
            outer.value = select(left > band, outer.value, outer.value + 1)


def _quotient_and_rest(number: Int, divisor: Int) -> tuple[Int, Int]:
    quotient = number // maximum(divisor, 1)
    return quotient, number - quotient * divisor


def _wrong_sizes(args: Arguments) -> Iterator[tuple[str, Bool]]:
    """A size outside its bounds, or one that does not follow from the others, is a fault of its first argument."""
    signature = args.signature
    owners = {size: argument.name for argument in reversed(signature.arguments) for size in argument.shape}
    for name, (low, high) in signature.bounds.items():
        yield owners[name], (args.size(name) < low) | (args.size(name) > high)
    for name, size in signature.derived.items():
        yield owners[name], ~args.f.value(equal(args.size(name), args.evaluate(size)))
