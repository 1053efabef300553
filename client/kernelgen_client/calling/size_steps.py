"""A binding's derived sizes and bounds, as steps that the native entry runs on the argument block."""

from typing import NamedTuple

from kernelgen_client.calling.binding import Binding
from kernelgen_client.calling.sizes import Expression, is_derived


class Step(NamedTuple):
    """`result = operation(left, right)`, where all three are slots of the block."""

    operation: str
    result: int
    left: int
    right: int


class SizeSteps:
    """The rules that the bound arguments have not settled. `block` has more slots, for constants and results."""

    def __init__(self, binding: Binding) -> None:
        self.steps: list[Step] = []
        self.block: list[int] = binding.block().tolist()
        self._size_slots: dict[str, int] = binding.manifest["sizes"]
        self._slots: dict[object, int] = {}  # of the constants and operations so far, so that none is repeated
        rules, known = binding.size_rules, binding.sizes
        for name, expression in rules.derived.items():
            if not is_derived(name, known):
                slot = self._size_slots[name]
                self.steps.append(Step("assign", slot, slot, self._slot_of(expression)))
        for name, (low, high) in rules.bounds.items():
            if name not in known:
                for smaller, larger in ((low, name), (name, high)):
                    self.steps.append(Step("require_at_most", 0, self._slot_of(smaller), self._slot_of(larger)))

    def _slot_of(self, expression: Expression) -> int:
        if isinstance(expression, str):
            return self._size_slots[expression]
        if isinstance(expression, int):
            return self._slots.get(expression) or self._new_slot(expression, expression)
        operation, left, right = key = expression[0], self._slot_of(expression[1]), self._slot_of(expression[2])
        if key not in self._slots:
            self.steps.append(Step(operation, self._new_slot(key, 0), left, right))
        return self._slots[key]

    def _new_slot(self, key: object, value: int) -> int:
        self._slots[key] = len(self.block)
        self.block.append(value)
        return self._slots[key]
