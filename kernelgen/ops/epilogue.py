"""What happens to a product's sums on their way to dst, as a formula whose leaves are the sum, numbers and arguments.

A fused product brings its formula, and any other config's scales, bias and post-ops are translated into one. A
`Fetcher` finds the arguments' elements, for every op and on the GPU too.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from kernelgen.config import Binary, Brgemm, RnnPostgemm, Sum
from kernelgen.config.product import ProductConfig
from kernelgen.config.steps import Fused
from kernelgen.hardware.dtypes import DTYPES, F32, DType
from kernelgen.ir.formulas import COLUMN, ROW, Apply, Formula, Read, Result, Term, number
from kernelgen.lang import Function, Int, Value, View, known, narrow, widen
from kernelgen.maths import functions
from kernelgen.ops.evaluator import Evaluator, Point

LoadElements = Callable[[View], Value]  # from a view, the elements that go with the lanes of a result
Known = Mapping[Term, Value]


@dataclass(frozen=True)
class Epilogue:
    formula: Formula
    dtype: DType = F32  # of dst

    @classmethod
    def of(cls, config: ProductConfig | RnnPostgemm, folded: bool = False) -> "Epilogue":
        """If `folded`, scales take one multiply-add each, for sums so short that a division would take longer."""
        root = config.formula.root if isinstance(config, Fused) else _PostOpFormula(config).root(folded)
        if isinstance(root, Apply) and root.function == "saturate":  # a store saturates by itself
            root = root.operands[0]
        return cls(Formula(root), DTYPES[config.dst.dtype])

    @property
    def reads(self) -> list[Read]:
        return self.formula.of_kind(Read)

    @cached_property
    def dst(self) -> Read:
        return Read("dst", "full", self.dtype.name)

    def stored(self, x: Value) -> Value:
        """The formula's value as elements of dst."""
        return x if x.dtype == self.dtype else narrow(widen(x), self.dtype)

    @cached_property
    def cost(self) -> int:
        """About how many instructions a vector takes, with its store. What rows or columns share is not counted."""
        if self.dtype == F32:
            store = 1
        elif self.dtype.is_integer or self.dtype.bits == 16:
            store = 4
        else:
            store = 16
        return store + sum(map(functions.cost, self._functions))

    @property
    def has_long_function(self) -> bool:
        return any(map(functions.is_long, self._functions))

    @property
    def _functions(self) -> list[str]:
        """Those that are applied to each element."""
        return [term.function for term in self.formula.of_kind(Apply) if term.axes == {ROW, COLUMN}]


@dataclass(frozen=True)
class Fetcher:
    """Where the epilogue's arguments and dst lie. Each view has the axes row and column, and a stride of 0 repeats."""

    epilogue: Epilogue
    views: Mapping[Read, View]
    down: int = ROW  # the formula's axis that comes first in the views

    @classmethod
    def of(
        cls, epilogue: Epilogue, vector: Callable[[str], View], matrix: Callable[[str], View], column: Int = 0
    ) -> "Fetcher":
        """A fetcher whose views start at `column`.

        `matrix` gives an argument of dst's shape from that column on, and `vector` gives any other one whole.
        """

        def view(read: Read) -> View:
            if read.broadcast == "full":
                return matrix(read.array)
            strides = tuple(1 if axis in read.axes else 0 for axis in (ROW, COLUMN))
            return replace(vector(read.array), strides=strides).at(0, column)

        return cls(epilogue, {read: view(read) for read in (epilogue.dst, *epilogue.reads)})

    def at(self, row: Int, column: Int = 0) -> "Fetcher":
        return replace(self, views={read: view.at(row, column) for read, view in self.views.items()})

    @property
    def T(self) -> "Fetcher":
        views = {read: view.T for read, view in self.views.items()}
        return replace(self, views=views, down=COLUMN if self.down == ROW else ROW)

    @property
    def dst(self) -> View:
        return self.views[self.epilogue.dst]

    def for_all_rows(self, load: LoadElements) -> Known:
        """The terms that have the same value in every row."""
        evaluator, point = _EpilogueEvaluator(self.dst.pointer.f, self.views, load), Point()
        return {
            term: evaluator.value(term, point) for term in self.epilogue.formula.terms if self.down not in term.axes
        }

    def finish(self, sums: Value, load: LoadElements, shared: Known | None = None) -> Value:
        """The formula's value for the sums at the views' origin."""
        evaluator = _EpilogueEvaluator(sums.f, self.views, load, sums)
        return evaluator.value(self.epilogue.formula.root, Point(values=dict(shared or {}))).splat(sums.lanes)


class _EpilogueEvaluator(Evaluator):
    def __init__(self, f: Function, views: Mapping[Read, View], load: LoadElements, sums: Value | None = None) -> None:
        super().__init__(f)
        self._views, self._load, self._sums = views, load, sums

    def compute(self, term: Term, point: Point) -> Value:
        """A kernel may hold integer sums in f32, so a cast starts from the sums as they are held."""
        match term:
            case Result() | Apply("cast", (Result(),)):
                assert self._sums is not None
                return functions.cast(self._sums, term.dtype)
        return super().compute(term, point)

    def fetch(self, term: Term, point: Point) -> Value:
        assert isinstance(term, Read)
        view = self._views[term]
        is_scalar = all(known(stride, 0) for stride in view.strides)
        x = view.get() if is_scalar else self._load(view)
        return widen(x) if x.dtype.is_float else x


def _in_f32(x: Term | float) -> Term:
    if isinstance(x, int | float):
        return number(x, "f32")
    return x if DTYPES[x.dtype].is_float else Apply("cast", (x,), "f32")


def _apply(function: str, *operands: Term | float, alpha: float = 0, beta: float = 0) -> Apply:
    return Apply(function, tuple(map(_in_f32, operands)), "f32", alpha, beta)


def _affine(x: Term, factor: Term, addend: Term | None) -> Term:
    return _apply("mul", x, factor) if addend is None else _apply("fma", x, factor, addend)


class _PostOpFormula:
    """Writes post_ops(sums × scales + bias) / dst_scale + dst_zero_point as a formula."""

    def __init__(self, config: ProductConfig | RnnPostgemm) -> None:
        self._config, self._signature = config, config.signature()

    def _read(self, name: str, broadcast: str) -> Read:
        return Read(name, broadcast, self._signature[name].dtype)

    def root(self, folded: bool) -> Term:
        config = self._config
        factors = {"src": config.src}
        if isinstance(config, ProductConfig):
            factors["weights"] = config.weights
        # A group's scale changes along the sum, so the product has applied it already.
        scales = [self._read(f"{name}_scale", x.scale) for name, x in factors.items() if x.scale and x.scale != "group"]
        is_exact = DTYPES[config.src.dtype].is_integer and not any(x.scale for x in factors.values())
        x = self._accumulated(Result("s32" if is_exact and config.dst.dtype == "s32" else "f32"))
        bias = self._read("bias", "channel") if config.bias else None
        if folded and scales:
            x = _affine(x, _apply("mul", *scales) if len(scales) > 1 else scales[0], bias)
        else:
            for scale in scales:
                x = _apply("mul", x, scale)
            if bias:
                x = _apply("add", x, bias)
        return self._requantised(self._post_ops(x), folded)

    def _add(self, x: Term, y: Term) -> Term:
        """Two s32 on their way to an s32 dst are added as integers."""
        if x.dtype == y.dtype == self._config.dst.dtype == "s32":
            return Apply("add", (x, y), "s32")
        return _apply("add", x, y)

    def _accumulated(self, x: Term) -> Term:
        """Brgemm's alpha × x + beta × acc."""
        config = self._config
        if not isinstance(config, Brgemm):
            return x
        if config.alpha != 1:
            x = _apply("linear", x, alpha=config.alpha)
        if not config.beta:
            return x
        acc = self._read("acc", "full")
        return self._add(x, acc) if config.beta == 1 else _apply("fma", acc, config.beta, x)

    def _post_ops(self, x: Term) -> Term:
        for op in self._config.post_ops:
            if isinstance(op, Sum):
                before = self._read("dst", "full")
                x = _apply("fma", _apply("sub", before, op.zero_point) if op.zero_point else before, op.scale, x)
            elif isinstance(op, Binary):
                x = _apply(op.op, x, self._read(op.arg, op.broadcast))
            else:
                x = _apply(op.op, x, alpha=op.alpha or 0, beta=op.beta or 0)
        return x

    def _requantised(self, x: Term, folded: bool) -> Term:
        dst = self._config.dst
        zero_point = self._read("dst_zero_point", dst.zero_point) if dst.zero_point else None
        if dst.scale:
            scale = self._read("dst_scale", dst.scale)
            if folded:
                return _affine(x, _apply("div", 1.0, scale), zero_point)
            x = _apply("div", x, scale)
        return self._add(x, zero_point) if zero_point else x
