"""Writes one function's instructions as text.

LLVM's own search for repeated and loop-invariant instructions is slow. Here control flow is structured, so both take
one look-up as an instruction is written: a *pure* one is reused if an equal one is in scope, and otherwise goes in
front of the outermost loop that its operands do not depend on.
"""

from collections.abc import Hashable
from typing import NamedTuple

from kernelgen.lang.bounds import ANY_S64, Bounds


class Scope:
    """One side of a branch, or a loop. While it is open, all that was written in it has run before the next line."""

    is_open = True


_EVERYWHERE = Scope()


class IrValue:
    """A constant, a parameter or an instruction's result. Formatted, it is its type and its name."""

    __slots__ = ("bounds", "level", "name", "scope", "type")

    def __init__(
        self, type: str, name: str, level: int = 0, scope: Scope = _EVERYWHERE, bounds: Bounds = ANY_S64
    ) -> None:
        self.type = type
        self.name = name
        self.level = level  # the number of loops around it
        self.scope = scope
        self.bounds = bounds  # of an s64 or a condition: the lowest and the highest that it can be

    @property
    def is_literal(self) -> bool:
        return self.name[0] not in "%@"

    @property
    def is_in_scope(self) -> bool:
        return self.scope.is_open

    def __format__(self, _: str) -> str:
        return f"{self.type} {self.name}"


class BasicBlock:
    def __init__(self, label: str) -> None:
        self.label = label
        self.lines: list[str] = []
        self.last_line = "unreachable"

    def text(self) -> str:
        return "\n  ".join([f"{self.label}:", *self.lines, self.last_line])


class _Place(NamedTuple):
    block: BasicBlock
    scope: Scope


class IrBuilder:
    def __init__(self, rearranges: bool) -> None:
        """Unless it `rearranges`, instructions stay where and as they are written."""
        self.rearranges = rearranges
        self.blocks: list[BasicBlock] = []
        self._names = 0
        self._scopes = [Scope()]
        self._before_loops: list[_Place] = []  # of each loop around the next line, from the outermost in
        self.written: dict[Hashable, IrValue] = {}  # what may be reused while it is in scope
        self._memory = 0  # changes wherever memory may
        self.level = 0
        self._entry = self.new_block("entry")
        self.block = self._entry
        self.continue_at(self.new_block("start"))

    @property
    def scope(self) -> Scope:
        return self._scopes[-1]

    def name(self) -> str:
        self._names += 1
        return f"%v{self._names}"

    # Instructions

    def pure(self, type: str, text: str, level: int, bounds: Bounds = ANY_S64) -> IrValue:
        """An instruction that only computes. It may move out to `level`: its operands', unless it can trap."""
        found = self.written.get(text)
        if found and found.scope.is_open:
            return found
        if level < self.level and self.rearranges:
            block, scope = self._before_loops[level]
        else:
            block, scope, level = self.block, self._scopes[-1], self.level
        name = self.name()
        block.lines.append(f"{name} = {text}")
        result = self.written[text] = IrValue(type, name, level, scope, bounds)
        return result

    def read(self, type: str, text: str) -> IrValue:
        """An instruction that reads memory. An equal one is reused if nothing may have been written since."""
        found = self.written.get((text, self._memory))
        if found and found.scope.is_open:
            return found
        result = self.written[text, self._memory] = self.here(type, text)
        return result

    def effect(self, type: str, text: str) -> IrValue:
        """An instruction that may write memory, or do anything else."""
        self._memory += 1
        return self.here(type, text)

    def here(self, type: str, text: str) -> IrValue:
        """An instruction that is neither reused nor moved, and writes nothing that `read` could see."""
        name = self.name()
        self.block.lines.append(text if type == "void" else f"{name} = {text}")
        return IrValue(type, name, self.level, self._scopes[-1])

    def alloca(self, text: str) -> IrValue:
        name = self.name()
        self._entry.lines.append(f"{name} = alloca {text}")
        return IrValue("ptr", name)

    def extract(self, aggregate: IrValue, index: int, type: str) -> IrValue:
        return self.here(type, f"extractvalue {aggregate}, {index}")

    # Control flow

    def new_block(self, kind: str) -> BasicBlock:
        self.blocks.append(BasicBlock(f"{kind}.{len(self.blocks)}"))
        return self.blocks[-1]

    def end_block(self, last_line: str, following: BasicBlock) -> None:
        """Later instructions go into `following`."""
        self.block.last_line = last_line
        self.block = following

    def jump(self, to: BasicBlock, following: BasicBlock) -> None:
        self.end_block(f"br label %{to.label}", following)

    def continue_at(self, block: BasicBlock) -> None:
        self.jump(block, block)

    def fork(self, condition: IrValue, yes: BasicBlock, no: BasicBlock, following: BasicBlock) -> None:
        self.end_block(f"br {condition}, label %{yes.label}, label %{no.label}", following)

    def open_scope(self) -> None:
        self._scopes.append(Scope())

    def close_scope(self) -> None:
        self._scopes.pop().is_open = False

    def open_loop(self, first: BasicBlock) -> None:
        """Ends the current block, which stays the place for what is invariant in the loop that begins at `first`."""
        self._before_loops.append(_Place(self.block, self.scope))
        self.continue_at(first)
        self.open_scope()
        self.level += 1
        self._memory += 1  # a later line of the loop may have written it

    def close_loop(self) -> None:
        self._before_loops.pop()
        self.close_scope()
        self.level -= 1
