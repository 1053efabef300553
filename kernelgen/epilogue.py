"""What happens to a result on its way to dst: scales, bias and post-ops as one list of steps.

The steps know which arguments they read and how those broadcast. The op knows where they lie, and fetches them.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kernelgen.config import Binary, Operand, PostOp, Sum
from kernelgen.dtypes import DTYPES, F32, S32, DType
from kernelgen.lang import Value, fma, narrow, widen
from kernelgen.maths import BINARY, ELTWISE


@dataclass(frozen=True)
class Source:
    name: str  # of the argument
    broadcast: str  # tensor, row, channel or full


@dataclass(frozen=True)
class Combine:
    """x `op` source"""

    op: str
    source: Source
    exact: bool = False  # a sum of two s32 on its way to an s32 dst stays an integer


@dataclass(frozen=True)
class AddScaled:
    """x + scale × (source − zero_point)"""

    source: Source
    scale: float
    zero_point: int = 0


@dataclass(frozen=True)
class Activate:
    op: str
    alpha: float = 0
    beta: float = 0


Step = Combine | AddScaled | Activate
Fetch = Callable[[Source], Value]  # the stored elements that go with the value at hand, or one for all its lanes


@dataclass(frozen=True)
class Epilogue:
    steps: tuple[Step, ...] = ()
    dtype: DType = F32

    @classmethod
    def of(
        cls,
        post_ops: Iterable[PostOp],
        *,
        first: Iterable[Step] = (),
        bias: str | None = None,
        dst: Operand | None = None,
    ) -> "Epilogue":
        """The op's own `first` steps, the bias, the post-ops, and dst's scale and zero point."""
        steps = [*first, *([Combine("add", Source("bias", "channel"))] if bias else []), *map(_lower, post_ops)]
        if dst and dst.scale:
            steps.append(Combine("div", Source("dst_scale", dst.scale)))
        if dst and dst.zero_point:
            steps.append(Combine("add", Source("dst_zero_point", dst.zero_point), exact=True))
        return cls(tuple(steps), DTYPES[dst.dtype] if dst else F32)

    @property
    def sources(self) -> list[Source]:
        return list(dict.fromkeys(step.source for step in self.steps if not isinstance(step, Activate)))

    @property
    def cost(self) -> int:
        """About how many instructions a vector takes, with its store."""
        store = 1 if self.dtype == F32 else 4 if self.dtype.is_integer or self.dtype.bits == 16 else 16
        return store + sum(ELTWISE[step.op][1] if isinstance(step, Activate) else 1 for step in self.steps)

    def __call__(self, x: Value, fetch: Fetch) -> Value:
        """From f32 or s32 to the elements to store."""
        for step in self.steps:
            if isinstance(step, Activate):
                x = ELTWISE[step.op][0](widen(x), step.alpha, step.beta)
                continue
            other = fetch(step.source).splat(x.lanes)
            if isinstance(step, AddScaled):
                x = fma(widen(other) - step.zero_point, step.scale, widen(x))
            elif step.exact and x.dtype == other.dtype == self.dtype == S32:
                x = x + other
            else:
                x = BINARY[step.op](widen(x), widen(other))
        return x if x.dtype == self.dtype else narrow(widen(x), self.dtype)


def scale_of(name: str, operand: Operand) -> list[Step]:
    """The step for an input's scale, unless it has none or the scale changes along the sum."""
    return [Combine("mul", Source(f"{name}_scale", operand.scale))] if operand.scale not in (None, "group") else []


def _lower(op: PostOp) -> Step:
    if isinstance(op, Sum):
        return AddScaled(Source("dst", "full"), op.scale, op.zero_point)
    if isinstance(op, Binary):
        return Combine(op.op, Source(op.arg, op.broadcast))
    return Activate(op.op, op.alpha or 0, op.beta or 0)
