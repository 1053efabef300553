"""A binding's derived sizes and bounds, as steps that the native entry runs on the argument block."""

from typing import NamedTuple

from kernelgen_client.calling.binding import Binding
from kernelgen_client.calling.sizes import fold, is_derived


class SlotOperation(NamedTuple):
    """`result = operation(left, right)`, where all three are slots of the block."""

    operation: str
    result: int
    left: int
    right: int


class SizeSteps:
    """Compiles the rules that the bound arguments have not settled. `block` gets slots for constants and results."""

    def __init__(self, binding: Binding) -> None:
        self.steps: list[SlotOperation] = []
        self.block: list[int] = binding.block().tolist()
        self._slots: dict[int | str, int] = dict(binding.manifest["sizes"])  # of the sizes, and the constants so far
        for name, expression in binding.size_rules.derived.items():
            if not is_derived(name, binding.sizes):
                value = fold(expression, self._slot_of, self._compute)
                self.steps.append(SlotOperation("assign", self._slots[name], self._slots[name], value))
        for name, (low, high) in binding.size_rules.bounds.items():
            if name not in binding.sizes:
                self.steps.append(SlotOperation("require_at_most", 0, self._slot_of(low), self._slots[name]))
                self.steps.append(SlotOperation("require_at_most", 0, self._slots[name], self._slot_of(high)))

    def _slot_of(self, leaf: int | str) -> int:
        if isinstance(leaf, int) and leaf not in self._slots:
            self._slots[leaf] = self._new_slot(leaf)
        return self._slots[leaf]

    def _compute(self, operation: str, left: int, right: int) -> int:
        result = self._new_slot(0)
        self.steps.append(SlotOperation(operation, result, left, right))
        return result

    def _new_slot(self, value: int) -> int:
        self.block.append(value)
        return len(self.block) - 1
