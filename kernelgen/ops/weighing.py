"""Attention's row program, which turns rows of scores into weights in place."""

from collections.abc import Sequence
from itertools import permutations

from kernelgen.config.steps import AttentionConfig
from kernelgen.hardware.dtypes import F32, U8
from kernelgen.ir.formulas import Apply, Number, Reduction, Result, Term
from kernelgen.lang import Int, Value, View, select
from kernelgen.maths.functions import working_type
from kernelgen.ops.evaluator import Point
from kernelgen.ops.nest.evaluation import Evaluation
from kernelgen.ops.nest.lockstep import Lockstep
from kernelgen.ops.nest.program import row_bytes
from kernelgen.ops.nest.rows import kept_terms, passes, row_reductions
from kernelgen.ops.product.formats import spread_over_sets
from kernelgen.ops.program import Arguments


def _guarded_softmax(root: Term) -> Term | None:
    """Returns the softmax in `where(isnan(softmax), 0, softmax)`, as PyTorch exports attention.

    Its weights are NaN either nowhere in a row or everywhere, and then its factor is NaN too.
    """
    match root:
        case Apply("where", (Apply("not", (Apply("equal", (a, b)),)), Number(0), softmax)) if a is b is softmax:
            match softmax:
                case Apply("mul", (Apply(function) as x, Apply("div", (Number(1), Reduction("add", terms))))):
                    return softmax if terms is x and function.endswith("exp_of_negative") else None
    return None


def _split_off_factor(root: Term, axis: int) -> tuple[Term, Term | None]:
    """Splits off a last factor that holds for a whole row, as a softmax's does. It is cheaper to apply after P·V."""
    if isinstance(root, Apply) and root.function == "mul":
        for weight, factor in permutations(root.operands):
            if axis in weight.axes - factor.axes:
                return weight, factor
    return root, None


class Weighing:
    def __init__(self, config: AttentionConfig, lanes: int, rows: int) -> None:
        """It takes so many `rows` at once."""
        self.config = config
        self.lanes = lanes
        self.rows = rows
        softmax = _guarded_softmax(config.formula.root)
        self._clears_nans = softmax is not None
        self._weight, self._factor = _split_off_factor(softmax or config.formula.root, config.row[0])
        self._kept = kept_terms(config, self._weight)
        # Weights that the last reduction computes go straight to the place of their scores.
        self._in_place = self._kept.get(self._weight) == len(passes(config, self._weight)) - 2
        if self._in_place:
            del self._kept[self._weight]

    def scratch_bytes(self, args: Arguments) -> Int:
        return len(self._kept) * self.rows * self._pitch(args)

    def _pitch(self, args: Arguments) -> Int:
        return spread_over_sets(row_bytes(args, self.config, self.lanes))

    def run(
        self,
        args: Arguments,
        scratch: Value,
        points: Sequence[Point],
        scores: Sequence[View],
        keys: Int,
        first: Int = 0,
    ) -> list[Value]:
        """Returns for each row the factor that its weights still lack. There must be a key, and rows may repeat.

        The keys before `first`, which begins a vector, have no weight and are not touched.
        """
        f = args.f
        room = View(scratch, U8, (self.rows * self._pitch(args), self._pitch(args)))
        places: dict[Term, Sequence[View]] = dict.fromkeys(self.config.formula.of_kind(Result), scores)
        if self._in_place:
            places[self._weight] = scores
        for number, term in enumerate(self._kept):
            places[term] = [View(room.at(number, i).pointer, working_type(term.dtype)) for i in range(self.rows)]
        evaluation = Evaluation(args, self.config, self.lanes, {})
        lockstep = Lockstep(evaluation, points, keys, places, first)
        for term in row_reductions(self.config):  # in this order, as the last may overwrite the scores
            lockstep.reduce(term)
        if not self._in_place:
            lockstep.store(self._weight, scores)
        factors = [evaluation.value(self._factor, point) if self._factor else f.value(1.0) for point in points]
        if not self._clears_nans:
            return factors
        for row, factor in zip(scores, factors, strict=True):
            for _ in f.when(factor.is_nan()):
                for key in f.loop(first, keys, self.lanes):
                    row.at(key).store(f.const(0, F32, self.lanes))
        return [select(factor.is_nan(), 0, factor) for factor in factors]
