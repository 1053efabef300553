"""Which tensors are written to memory. Every other one is computed inside the kernel that needs it.

A *root* is written by a step of its own, and its *group* is the tensors that the step computes on the way. This
decides hopefully: where a formula turns out not to hold a tensor, that is written to memory after all.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kernelgen.graph.slots import as_cleared
from kernelgen.graph.tensors import VIEWS, Tensor
from kernelgen.graph.views import permute
from kernelgen.ir.algebra import at_least, typical

LEAVES = ("input", "weight", "literal", "buffer", "iota", "parameter")
FUSIBLE = ("map", "reduce", "take", "concat")
PRODUCTS = ("matmul", "conv")
LARGEST_GROUP = 64
SMALL_MASK = 2**18  # the elements of a mask of floats that is better read than computed
_MASKING = ("where", "cast", "equal", "less", "at_most", "not", "and", "or", "add", "sub", "mul", "min", "max")
CHEAP_DEPTH = 6  # so short a chain of integer operations is computed wherever it is needed
CHANNELS_LAST = (0, 2, 3, 1)


class Use(NamedTuple):
    root: Tensor | None  # None if the user reads memory
    repeated: bool  # whether elements are used several times, or some not at all


def _enlarges(take: Tensor) -> bool:
    """Along other axes than the last."""
    source = take.operands[0]
    return (
        source.rank == take.rank > 0 and take.data[0][-1] is not None and typical(source.count) <= typical(take.count)
    )


class Groups:
    def __init__(self, order: Sequence[Tensor], results: Iterable[Tensor]) -> None:
        """`order` has each tensor after its operands, and `results` must end up in memory."""
        self.roots: set[Tensor] = set()
        self.members: dict[Tensor, list[Tensor]] = defaultdict(list)  # of each root's group, the latest first
        self.layouts: dict[Tensor, Tensor] = {}  # for a tensor, the view of it that a user needs dense
        self.users = Counter(operand for tensor in order for operand in tensor.operands)
        self.attention: dict[Tensor, Tensor] = {}  # for a product, the row program that it may take in
        self._depths: dict[Tensor, int] = {}
        self._statistics: set[Tensor] = set()
        self._masks: set[Tensor] = set()
        self._uses: dict[Tensor, set[Use]] = defaultdict(set)
        for tensor in results:
            self._want(tensor)
            self._uses[tensor].add(Use(None, False))
            self.users[tensor] += 1
        for tensor in order:
            self._classify(tensor)
        for tensor in reversed(order):
            self._place(tensor)
        for tensor in order:
            self._find_attention(tensor)

    def _want(self, view: Tensor) -> None:
        base = view
        while base.op in ("reshape", "permute"):
            base = base.operands[0]
        self.layouts.setdefault(base, view)

    def _classify(self, x: Tensor) -> None:
        if x.op == "reduce" or (x.op in ("map", "reshape") and self._statistics.intersection(x.operands)):
            self._statistics.add(x)
        of_size = x.op == "map" and x.data[0] == "cast" and x.count == 1 and x.operands[0].op == "literal"
        if of_size or (x.op == "map" and not any(each.is_float for each in (x, *x.operands))):
            # A mask that is larger than all it is made of is better computed than read.
            operands = [] if all(operand.op == "expand" for operand in x.operands) else x.operands
            self._depths[x] = 1 + sum(self._depths.get(operand.base, 0) for operand in operands)
        if self._is_large_mask(x):
            self._masks.add(x)
            self._depths.setdefault(x, 1 + sum(self._depths.get(operand.base, 0) for operand in x.operands))
        if x.op in PRODUCTS:
            self._want(x.operands[0] if x.op == "matmul" else permute(x.operands[0], CHANNELS_LAST))

    def _is_large_mask(self, x: Tensor) -> bool:
        """True for a table of integers along two axes, such as queries by keys, and for cheap functions of one."""
        if x.op != "map" or x.data[0] not in _MASKING or at_least(SMALL_MASK, x.count):
            return False
        others = [operand for operand in x.operands if operand.base not in self._masks]
        if not all(operand.op == "expand" for operand in others):
            return False
        return len(others) < len(x.operands) or (x in self._depths and all(each.core.count != 1 for each in others))

    def _place(self, x: Tensor) -> None:
        uses = self._uses.pop(x, set())
        if x.op in VIEWS:
            self._uses[x.operands[0]] |= {Use(root, again or x.op in ("expand", "slice")) for root, again in uses}
            return
        if x.op in LEAVES:
            return
        if not self._joins(x, uses):
            self.roots.add(x)
            uses = {Use(x, False)}
        for root in {use.root for use in uses if use.root}:
            self.members[root].append(x)
            # What is enlarged into a row-major result had better be turned round while it is still small.
            if x.op == "take" and self.layouts.get(root) is root and _enlarges(x):
                self._want(x.operands[0])
        for index, operand in enumerate(x.operands):
            in_memory = x.op not in (*FUSIBLE, "scan", "scatter") or (x.op == "take" and index == 0)
            inherited = {Use(root, again and x.op != "reduce") for root, again in uses}
            self._uses[operand] |= {Use(None, False)} if in_memory else inherited

    def _joins(self, x: Tensor, uses: set[Use]) -> bool:
        roots = {use.root for use in uses if use.root}
        if not uses or any(use.root is None for use in uses) or x.op not in (*FUSIBLE, *PRODUCTS) or x.op == "concat":
            return False
        if any(len(self.members[root]) >= LARGEST_GROUP for root in roots):
            return False
        if self._depths.get(x, CHEAP_DEPTH + 1) <= CHEAP_DEPTH:
            return True
        if len(roots) > 1 or any(x.constant != root.constant for root in roots):
            return False
        return x in self._statistics or not any(use.repeated for use in uses)

    def _find_attention(self, x: Tensor) -> None:
        if x.op != "matmul" or x.operands[1].constant or x.dtype != "f32" or len(x.operands) > 2:
            return
        weights = x.operands[0]
        while weights.op == "reshape" and self.users[weights] == 1:
            weights = weights.operands[0]
        group = [member.op for member in self.members.get(weights, ())]
        if weights.op == "map" and self.users[weights] == 1 and "reduce" in group and "matmul" in group:
            self.attention[x] = weights
            self.roots.discard(weights)
            if as_cleared(x.operands[1]):
                self.roots.discard(x.operands[1])
