"""From steps to the walker's instructions, in four sections.

`start` fills a new frame, `load` prepares the weights, `sizes` follows the inputs' shapes, and `run` is one call.
"""

import functools
import struct
from collections import ChainMap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kernelgen.ir import algebra
from kernelgen.ir.algebra import Atom, Size
from kernelgen.ir.checks import CALLS, ENTROPY, UNWANTED, Check
from kernelgen.ir.errors import Refused
from kernelgen.planning import steps
from kernelgen.planning.memory import Slot
from kernelgen.planning.steps import Address, Arguments, Buffer, Step
from kernelgen.runtime.instructions import ANY_VALUE, HOST, LARGEST_READ, WORDS, Op

SECTIONS = ("start", "load", "sizes", "run")
RECORD = ("plan", "tasks", "run", "call", "team", "work")  # the runtime's `Kernel`
ALIGNMENT = 64
_OPERATIONS = {"+": Op.ADD, "*": Op.MUL, "//": Op.DIV, "min": Op.MIN, "max": Op.MAX}


class _Computed(NamedTuple):
    register: int
    section: str  # the one that sets it


@dataclass
class _Resizing:
    """How `run` goes through `sizes` as a subroutine."""

    stops: int  # the register that is 0 if `sizes` is to return to `run` at its end
    entry: int  # the word of `sizes` at which it is entered
    back: int = 0  # the word of `run` that follows the jump there
    kept: dict[int, int] = field(default_factory=dict)  # registers that copy others, unless `run` has called `sizes`


class Assembler:
    def __init__(self) -> None:
        self.code: dict[str, list[int]] = {name: [] for name in SECTIONS}
        self.registers = len(HOST)
        self.relocations: list[tuple[int, int | None, Any]] = []  # a word of `start`; a kernel and its entry, or data
        self.data = bytearray()
        self.checks: list[dict[str, Any]] = []
        self.runs: list[steps.RunKernel] = []  # those of a call
        self.data_dependent_work: list[dict[Size, int]] = []  # of each of those: the registers, which it sets
        self.weights: list[str] = []  # in the order in which `load` asks for them
        self.variables: dict[Atom, int] = {CALLS: HOST.index("calls"), UNWANTED: HOST.index("unwanted")}
        self.places: dict[Buffer, tuple[int, int | None]] = {}  # the registers of a base address and of an offset
        self.offsets: dict[Buffer, Size] = {}  # of the current slice of a batch, in the caller's arrays
        self.growing: list[int] = []
        self.arena: list[tuple[int, int]] = []  # the registers of each of its buffers' offset and size
        self.meeting_order: dict[Buffer, int] = {}  # see `planning/joining.py`
        self._meetings: dict[tuple[int, steps.Joinable], int] = {}
        self._joined_rows = Buffer("growing", 0)
        self._section = "run"
        self._resizing: _Resizing | None = None
        self._known: dict[Any, int] = {}  # the registers that keep their value through a call
        self._in_call: ChainMap[Any, Any] = ChainMap()  # those that `run` has set or used, in each enclosing body
        self._operators = {name: functools.partial(self._combine, op) for name, op in _OPERATIONS.items()}

    def new(self, count: int = 1) -> int:
        self.registers += count
        return self.registers - count

    def _emit(self, section: str, op: Op, a: int = 0, b: int = 0, c: int = 0) -> int:
        self.code[section] += [op, a, b, c]
        return a

    def _operate(self, section: str, op: Op, b: int, c: int) -> int:
        known = self._in_call if section == "run" else self._known
        if (section, op, b, c) not in known:
            known[section, op, b, c] = self._emit(section, op, self.new(), b, c)
        return known[section, op, b, c]

    def number(self, number: int) -> int:
        if not -(2**63) <= number < 2**63:
            raise Refused("a size does not fit into 64 bits")
        if number not in self._known:
            low_half = (number + 2**31) % 2**32 - 2**31
            self._known[number] = self._emit("start", Op.SET, self.new(), low_half, number >> 32)
        return self._known[number]

    def size(self, size: Size) -> int:
        """The register that holds it."""
        if isinstance(size, int):
            return self.number(size)
        if size not in self._in_call:
            self._in_call[size] = algebra.fold(size, self._unknown, self._operators, self._constant, self._in_call)
        computed: _Computed = self._in_call[size]
        return computed.register

    def _constant(self, number: int) -> _Computed:
        return _Computed(self.number(number), "start")

    def _unknown(self, atom: Atom) -> _Computed:
        if atom.op == "packed" and atom not in self.variables:
            self.variables[atom] = self._emit("start", Op.CALL, self.new(), self._entry(atom.of, "packed_size"), 0)
            self.code["start"].append(0)
        if atom == ENTROPY and atom not in self.variables:
            self.variables[atom] = self.new()
        return _Computed(self.variables[atom], {"packed": "start", "input": "sizes", "read": "run"}[atom.op])

    def _combine(self, op: Op, b: _Computed, c: _Computed) -> _Computed:
        """Computes in the earliest section that has both operands."""
        section = max(b.section, c.section, key=SECTIONS.index)
        in_body = len(self._in_call.maps) > 1
        if section == "sizes" and in_body and (section, op, b.register, c.register) not in self._known:
            section = "run"  # inside a branch that is not taken, a size may be anything, so it is computed only there
        return _Computed(self._operate(section, op, b.register, c.register), section)

    def _in_image(self, kernel: int | None, what: Any, register: int) -> int:
        self.relocations.append((len(self.code["start"]) + 2, kernel, what))
        self._emit("start", Op.SET, register)
        return self._emit("start", Op.ADD, register, register, HOST.index("image"))

    def _entry(self, kernel: int, name: str) -> int:
        if (kernel, name) not in self._known:
            self._known[kernel, name] = self._in_image(kernel, name, self.new())
        return self._known[kernel, name]

    def _record(self, kernel: int) -> int:
        if (kernel, None) not in self._known:
            first = self._known[kernel, None] = self.new(len(RECORD))
            for register, name in enumerate(RECORD, first):
                if name == "team":
                    self._copy("start", register, HOST.index("team"))
                else:
                    self._in_image(kernel, name, register)
        return self._known[kernel, None]

    def lay_out(self, slots: dict[Buffer, Slot], base: str, section: str) -> int:
        """Places the slots one after another, and gives the register of their total size."""
        operate = functools.partial(self._operate, section)
        offsets: dict[Slot, int] = {}
        end = self.number(0)
        for buffer, slot in slots.items():
            if slot not in offsets:
                size = functools.reduce(functools.partial(operate, Op.MAX), map(self.size, slot.sizes), self.number(0))
                lines = operate(Op.DIV, operate(Op.ADD, size, self.number(ALIGNMENT - 1)), self.number(ALIGNMENT))
                size = operate(Op.MUL, lines, self.number(ALIGNMENT))
                offsets[slot] = end
                end = operate(Op.ADD, end, size)
                if base == "arena":  # in a register of its own, which a caller that has the buffer elsewhere sets
                    offsets[slot] = self._copy(section, self.new(), offsets[slot])
                    self.arena.append((offsets[slot], size))
            self.places[buffer] = HOST.index(base), offsets[slot]
        return end

    def _copy(self, section: str, into: int, source: int) -> int:
        return self._emit(section, Op.ADD, into, source, self.number(0))

    def _place(self, buffer: Buffer) -> tuple[int, int | None]:
        if buffer.kind == "sizes":
            values = list(map(self.size, buffer.sizes))
            first = self.new(len(values))
            for register, value in enumerate(values, first):
                self._copy(self._section, register, value)
            return HOST.index("frame"), self.number(8 * first)
        if buffer.size == 0 and buffer.kind in ("work", "constant"):  # no step writes it
            return HOST.index("frame"), None
        if buffer not in self.places and buffer.kind == "literal":
            self.data += bytes(-len(self.data) % 16)
            self.places[buffer] = self._in_image(None, len(self.data), self.new()), None
            self.data += buffer.data
        elif buffer not in self.places and buffer.kind in ("growing", "carried"):
            self.growing.append(self.new(2))  # the allocation, and the address of its contents
            self.places[buffer] = self.growing[-1] + 1, None
        return self.places[buffer]

    def share(self, slots: dict[Buffer, Slot]) -> None:
        """Growing buffers of one slot are one allocation."""
        firsts: dict[Slot, Buffer] = {}
        self.places |= {buffer: self._place(firsts.setdefault(slot, buffer)) for buffer, slot in slots.items()}

    def address(self, address: Address) -> int:
        register, offset = self._place(address.buffer)
        if offset is not None:
            register = self._emit(self._section, Op.ADD, self.new(), register, offset)
        if (more := address.offset + self.offsets.get(address.buffer, 0)) != 0:
            register = self._emit(self._section, Op.ADD, self.new(), register, self.size(more))
        return register

    def _call(self, arguments: Arguments, op: Op, a: int, b: int, c: int = 0) -> None:
        registers = [self.address(part) if isinstance(part, Address) else self.size(part) for part in arguments]
        self._emit(self._section, op, a, b, c)
        self.code[self._section] += [len(registers), *registers]

    def check(self, section: str, check: Check) -> None:
        register = self.size(check.size)
        message = [part if isinstance(part, str) else self.size(part) for part in check.message]
        self.checks.append({"message": message, "node": check.node})
        if check.other_case:
            self.checks[-1]["other_case"] = check.other_case
        self._emit(section, Op.REQUIRE, register, check.must_be_zero, len(self.checks))

    def assemble(self, section: str, all_steps: Iterable[Step]) -> None:
        self._section = section
        for step in all_steps:
            self._step(step)

    def begin_sizes(self, batch: Atom, size: Size) -> None:
        """Begins `sizes` by setting the size of the first slice of a batch. A `Resize` repeats all that follows."""
        self.variables[batch] = self._copy("sizes", self.new(), self.size(size))
        self._resizing = _Resizing(self._copy("sizes", self.new(), self.number(1)), len(self.code["sizes"]))

    def of_first_slice(self, register: int) -> int:
        """A copy of a register of `sizes` that no `Resize` changes, for the caller to read at any time."""
        assert self._resizing
        copy = self.new()
        self._resizing.kept[copy] = register
        return copy

    def table(self) -> tuple[list[int], dict[str, int]]:
        """The words of all sections, and each section's offset in bytes."""
        # The seed of the random operators that have none
        drawing = [Op.DRAW, self.variables[ENTROPY], 0, 0] if ENTROPY in self.variables else []
        self.code["run"][:0] = drawing
        if resizing := self._resizing:  # `run` follows `sizes` and its STOP
            back = len(drawing) + resizing.back
            self._emit("sizes", Op.JUMP, resizing.stops, WORDS * (len(resizing.kept) + 1) + back)
            for copy, register in resizing.kept.items():
                self._copy("sizes", copy, register)
            self.code["run"][back - 2] = resizing.entry - (len(self.code["sizes"]) + WORDS + back)
        words: list[int] = []
        offsets = {}
        for section, instructions in self.code.items():
            offsets[section] = 4 * len(words)
            words += [*map(int, instructions), int(Op.STOP), 0, 0, 0]
        return words, offsets

    def _step(self, step: Step) -> None:
        section = self._section
        match step:
            case Check():
                self.check(section, step)
            case steps.RunKernel(kernel, arguments) if section == "run":
                work = [x for x in (step.flops, step.traffic) if x is not None and "read" in algebra.kinds(x)]
                self.data_dependent_work.append({size: self.size(size) for size in work})
                self._call(arguments, Op.RUN, self._record(kernel), len(self.runs), self._meeting(step))
                self.runs.append(step)
            case steps.RunKernel(kernel, arguments):
                self._call(arguments, Op.RUN, self._record(kernel), -1)
            case steps.Pack(kernel, arguments, dst):
                self._call(arguments, Op.CALL, self.new(), self._entry(kernel, "pack"), self.address(Address(dst)))
            case steps.Fetch(Buffer(weight=str(name)) as dst):
                self._emit(section, Op.FETCH, len(self.weights), self.address(Address(dst)))
                self.weights.append(name)
            case steps.LoadSize(atom, address):
                register = self.variables[atom] = self._emit(section, Op.READ, self.new(), self.address(address))
                # Checks have been proved away with its bounds, and it may come from a file's weights, which can lie.
                if (atom.low, atom.high) != ANY_VALUE:
                    self._emit(section, Op.MAX, register, register, self.number(max(atom.low, -LARGEST_READ)))
                    self._emit(section, Op.MIN, register, register, self.number(min(atom.high, LARGEST_READ)))
            case steps.Grow(buffer, size, kept):
                self._emit(section, Op.GROW, self._allocation(buffer), self.size(size), self.size(kept))
            case steps.Assign(values):
                copies = {atom: self._copy(section, self.new(), self.size(value)) for atom, value in values.items()}
                for atom, copy in copies.items():
                    self._copy(section, self.variables.setdefault(atom, self.new()), copy)
            case steps.Swap(first, second):
                for word in (0, 1):
                    a, b = self._allocation(first) + word, self._allocation(second) + word
                    spare = self._copy(section, self.new(), a)
                    self._copy(section, a, b)
                    self._copy(section, b, spare)
            case steps.Resize():
                assert self._resizing
                self._copy(section, self._resizing.stops, self.number(0))
                self._emit(section, Op.JUMP, self.number(0))
                self._resizing.back = len(self.code[section])
            case steps.Choose(condition, yes, no):
                with self._skipped_if_zero(self.size(condition), WORDS):
                    self.assemble(section, yes)
                with self._skipped_if_zero(self.number(0)):
                    self.assemble(section, no)
            case steps.Repeat(condition, body):
                top = len(self.code[section])
                with self._skipped_if_zero(self.size(condition)):
                    self.assemble(section, body)
                    self._emit(section, Op.JUMP, self.number(0), top - len(self.code[section]) - WORDS)

    def _meeting(self, step: steps.RunKernel) -> int:
        """The register with the address of the step's `Meeting`, or 0. Equal products have the same one."""
        if not (joinable := step.joinable):
            return 0
        if (step.kernel, joinable) not in self._meetings:
            order = self.meeting_order[joinable.packed]
            words = [order, self._allocation(self._joined_rows), joinable.rows, len(joinable.arrays)]
            words += [word for array in joinable.arrays for word in array]
            record = Buffer("literal", 8 * len(words), data=struct.pack(f"<{len(words)}q", *words))
            self._meetings[step.kernel, joinable] = self.address(Address(record))
        return self._meetings[step.kernel, joinable]

    def _allocation(self, buffer: Buffer) -> int:
        """The first of a growing buffer's two registers."""
        return self._place(buffer)[0] - 1

    @contextmanager
    def _skipped_if_zero(self, register: int, more: int = 0) -> Iterator[None]:
        """`more` words after the body are skipped with it."""
        code = self.code[self._section]
        self._emit(self._section, Op.JUMP, register)
        start = len(code)
        self._in_call = self._in_call.new_child()
        yield
        self._in_call = self._in_call.parents
        code[start - 2] = len(code) - start + more
