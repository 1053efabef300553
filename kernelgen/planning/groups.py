"""Which tensors are written to memory. Every other one is computed inside the kernel that needs it.

A *root* is written by a step of its own, and its *group* is the tensors that the step computes on the way. This
decides hopefully: where a formula turns out not to hold a tensor, the planner splits that off as a root.
"""

from collections import defaultdict
from typing import NamedTuple

from kernelgen.hardware.targets import Target
from kernelgen.ir.algebra import at_least, typical
from kernelgen.ir.graphs import Graph
from kernelgen.ir.nodes import (
    Concat,
    Dense,
    Elementwise,
    Map,
    MatrixOperand,
    Permute,
    Reduce,
    Reshape,
    Scan,
    Scatter,
    Take,
)
from kernelgen.ir.patterns import Cast, Saturate
from kernelgen.ir.products import Attention, Contraction, MatMul, Scores
from kernelgen.ir.tensors import Expand, Leaf, Literal, Tensor, TensorView, in_order
from kernelgen.ir.verifying import within_attention

LARGEST_GROUP = 64
CHEAP_DEPTH = 6  # so short a chain of integer operations is computed wherever it is needed
_MASKING = ("where", "cast", "equal", "less", "at_most", "not", "and", "or", "add", "sub", "mul", "min", "max")


class Use(NamedTuple):
    root: Tensor | None  # None if the user reads memory
    repeated: bool  # whether elements are used several times, or some not at all


_IN_MEMORY = Use(None, False)


class Groups:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.roots: set[Tensor] = set()
        self.members: dict[Tensor, list[Tensor]] = defaultdict(list)  # of each root's group, the latest first
        self.layouts: dict[Tensor, Tensor] = {}  # for a tensor, the view of it that a user wants in row-major order
        self.unstorable = within_attention(graph.tensors)
        self._small_mask = target.l2 // 4  # the elements of a mask of floats that is better read than computed
        self._depths: dict[Tensor, int] = {}  # of the tensors that may be cheap enough to compute for each user
        self._statistics: set[Tensor] = set()  # reductions, and what follows from them before a broadcast
        self._masks: set[Tensor] = set()
        self._uses: dict[Tensor, set[Use]] = defaultdict(set)
        for x in graph.results:
            self._want(x.source if isinstance(x, Dense) else x)
            self._uses[x].add(_IN_MEMORY)
        for x in graph.tensors:
            self._classify(x)
        for x in reversed(graph.tensors):
            self._assign(x)

    def split_off(self, x: Tensor, root: Tensor) -> None:
        """Makes a root of a member of another root's group."""
        group = set(self.members[root])
        own = set(in_order([x], lambda each: each.operands if each in group or isinstance(each, TensorView) else ()))
        self.members[x] = [member for member in self.members[root] if member in own]

    def _want(self, view: Tensor) -> None:
        base = view
        while isinstance(base, Reshape | Permute):
            base = base.source
        self.layouts.setdefault(base, view)

    def _classify(self, x: Tensor) -> None:
        match x:
            case Dense(source) | MatMul(MatrixOperand(source)) | Scores(source):
                self._want(source)
            case Reduce():
                self._statistics.add(x)
            case Elementwise() | Reshape() if not self._statistics.isdisjoint(x.operands):
                self._statistics.add(x)
        if not isinstance(x, Map):
            return
        depth = 1 + sum(self._depths.get(operand.base, 0) for operand in x.operands)
        is_of_a_size = isinstance(x, Cast) and isinstance(x.first, Literal) and x.count == 1
        if is_of_a_size or not any(each.is_float for each in (x, *x.operands)):
            # A mask that is larger than all it is made of is better computed than read.
            self._depths[x] = 1 if all(isinstance(operand, Expand) for operand in x.operands) else depth
        if isinstance(x, Cast) and isinstance(x.first, Saturate) and x.first.is_float:
            self._depths[x] = 1  # each user widens a stored bf16 as it loads it
        if self._is_large_mask(x):
            self._masks.add(x)
            self._depths.setdefault(x, depth)

    def _is_large_mask(self, x: Map) -> bool:
        """True for a table of integers along two axes, such as queries by keys, and for cheap functions of one."""
        if x.function not in _MASKING:
            return False
        others = [operand for operand in x.operands if operand.base not in self._masks]
        if not all(isinstance(operand, Expand) for operand in others) or at_least(self._small_mask, x.count):
            return False
        return len(others) < len(x.operands) or (x in self._depths and all(each.core.count != 1 for each in others))

    def _assign(self, x: Tensor) -> None:
        """Makes it a root, or a member of its users' groups. All its users have been assigned."""
        uses = self._uses.pop(x, set())
        if isinstance(x, TensorView):
            visits_each_once = isinstance(x, Reshape | Permute)
            self._uses[x.source] |= {Use(root, repeated or not visits_each_once) for root, repeated in uses}
            return
        if isinstance(x, Leaf):
            return
        if not self._joins(x, uses):
            self.roots.add(x)
            uses = {Use(x, False)}
        for root in {use.root for use in uses if use.root}:
            self.members[root].append(x)
            if isinstance(x, Take) and self.layouts.get(root) is root and _upsamples(x):
                self._want(x.source)  # transpose before upsampling, when fewer elements move
        inherited = {Use(root, repeated and not isinstance(x, Reduce)) for root, repeated in uses}
        loaded = _loaded_operands(x)
        for operand in x.operands:
            self._uses[operand] |= {_IN_MEMORY} if operand in loaded else inherited

    def _joins(self, x: Tensor, uses: set[Use]) -> bool:
        if x in self.unstorable:
            return True
        roots = {use.root for use in uses if use.root}
        if any(use.root is None for use in uses) or not isinstance(x, Elementwise | Reduce | Take | Contraction):
            return False
        if any(len(self.members[root]) >= LARGEST_GROUP for root in roots):
            return False
        if x in self._depths and self._depths[x] <= CHEAP_DEPTH:
            return True
        if len(roots) > 1 or any(x.constant != root.constant for root in roots):
            return False
        return x in self._statistics or not any(use.repeated for use in uses)


def _loaded_operands(x: Tensor) -> tuple[Tensor, ...]:
    """Those that its step cannot compute on the way."""
    match x:
        case Elementwise() | Reduce() | Scan() | Concat() | Scatter():
            return ()
        case Take(source):
            return (source,)
        case Attention():
            return (x.values, *(x.key_stretches or ()))
    return x.operands


def _upsamples(x: Take) -> bool:
    """True if this gather upsamples an outer axis."""
    keeps_last_axis = x.source.rank == x.rank > 0 and isinstance(x.indices[-1], int)
    return keeps_last_axis and typical(x.source.count) <= typical(x.count)
