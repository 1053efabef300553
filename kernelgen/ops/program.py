"""What every CPU op has in common: the argument block, and the entry points of the C ABI."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from kernelgen.config import Config
from kernelgen.dtypes import DTYPES, POINTER, S32, S64
from kernelgen.lang import CACHE_LINE, Bool, Function, Int, Module, Value, View, load, round_up
from kernelgen.ops import supported
from kernelgen.signature import Signature
from kernelgen.targets import Target

C = TypeVar("C", bound=Config)
S = TypeVar("S")


@dataclass(frozen=True)
class Arguments:
    """The argument block, seen from one function."""

    block: Value
    signature: Signature

    @property
    def f(self) -> Function:
        return self.block.f

    def size(self, name: str, fixed: int | None = None) -> Int:
        """`fixed` is the config's value, if it has one."""
        return View(self.block, S64).get(self.signature.sizes[name]) if fixed is None else fixed

    def pointer(self, name: str) -> Value:
        return View(self.block, POINTER).get(self.signature.slots[name])

    @property
    def packed(self) -> Value:
        return View(self.block, POINTER).get(self.signature.packed_slot)

    def view(self, name: str) -> View:
        """An argument with its axes as they are stored."""
        argument, slot = self.signature[name], self.signature.slots[name]
        strides: list[Int] = [1] if argument.shape else []
        for axis, size in reversed(list(enumerate(argument.shape))[1:]):
            dense = strides[0] * (self.size(size) if isinstance(size, str) else size)
            strides.insert(0, load(self.block + 8 * (slot + axis), S64) if argument.strided else dense)
        return View(self.pointer(name), DTYPES[argument.dtype], tuple(strides))

    def call(self, name: str, body: Callable[..., None], *parameters: Int) -> None:
        """Runs `body(args, *parameters)` in a function of its own, which is written once for each name."""
        values, module = [self.f.value(x) for x in parameters], self.f.module
        if name not in module.subroutines:
            g = module.subroutines[name] = module.function(name, [POINTER, *(x.dtype for x in values)])
            body(Arguments(g.args[0], self.signature), *g.args[1:])
        self.f.call(module.subroutines[name], self.block, *values)


@dataclass(frozen=True)
class Plan:
    work: Int  # about the cycles that one thread would take
    phases: Int = 1
    shared_bytes: Int = 0
    thread_bytes: Int = 0


class Program(ABC, Generic[C, S]):
    """An op. Each method writes the body of the entry point of its name into `args.f`."""

    def __init__(self, config: C, target: Target, schedule: S) -> None:
        self.config, self.target, self.schedule = config, target, schedule

    def packed_size(self, args: Arguments) -> Int:
        return 0

    def pack(self, args: Arguments, packed: Value) -> None:
        """Copies all that is needed of the const arguments: `run` must not read them."""
        return

    def faults(self, args: Arguments) -> Iterator[tuple[str, Bool]]:
        """Arguments, each with a condition under which its values are out of range."""
        yield from ()

    @abstractmethod
    def plan(self, args: Arguments) -> Plan: ...

    @abstractmethod
    def tasks(self, args: Arguments, phase: Value) -> Int: ...

    @abstractmethod
    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        """`begin` is below `end`."""

    def generate(self, prefix: str) -> str:
        module, signature = Module(self.target), self.config.signature()
        supported.define(module, prefix)

        f = module.function(f"{prefix}_packed_size", [POINTER], S64, export=True)
        f.ret(self.packed_size(Arguments(f.args[0], signature)))

        f = module.function(f"{prefix}_pack", [POINTER, POINTER], export=True)
        self.pack(Arguments(f.args[0], signature), f.args[1])

        f = plan = module.function(f"{prefix}_plan", [POINTER, POINTER], S32, export=True)
        self._write_plan(Arguments(f.args[0], signature), View(f.args[1], S64))

        f = tasks = module.function(f"{prefix}_tasks", [POINTER, S64], S64, export=True)
        f.ret(self.tasks(Arguments(f.args[0], signature), f.args[1]))

        f = run = module.function(f"{prefix}_run", [POINTER, S64, S64, S64, POINTER, POINTER], export=True)
        for _ in f.when(f.args[2] < f.args[3]):
            self.run(Arguments(f.args[0], signature), *f.args[1:])

        f = module.function(f"{prefix}_call", [POINTER, POINTER], export=True)
        (block, scratch), planned = f.args, View(f.stack(32), S64)
        for _ in f.when(f.call(plan, block, planned.pointer).eq(0)):
            for phase in f.loop(planned.get(0)):
                f.call(run, block, phase, 0, f.call(tasks, block, phase), scratch, scratch + planned.get(1))
        return module.text()

    def _write_plan(self, args: Arguments, result: View) -> None:
        plan, names = self.plan(args), list(args.signature.slots)
        scratch = (round_up(size, CACHE_LINE) for size in (plan.shared_bytes, plan.thread_bytes))
        for index, number in enumerate((plan.phases, *scratch, plan.work)):
            result.set(index, number)
        for name, fault in self.faults(args):
            for _ in args.f.when(fault):
                args.f.ret(1 + names.index(name))
        args.f.ret(0)
