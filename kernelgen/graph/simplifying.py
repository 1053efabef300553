"""What an elementwise function may become while the graph is made: a literal, an operand, or a cheaper function."""

import math

import numpy as np

from kernelgen.graph import folding
from kernelgen.graph.halves import LOOSE_CAST
from kernelgen.graph.rewrites import by_reciprocal, is_moderate
from kernelgen.graph.tensors import Tensor
from kernelgen.hardware.dtypes import S32
from kernelgen.ir import algebra

_MODULAR = ("add", "sub", "mul", "neg", "where")  # these give the same whether an operand has wrapped or not
_LARGEST_FACTOR = 2**24  # an s32 formula with a larger coefficient may be meant to wrap, as a hash is
_IDENTITIES = {"add": -0.0, "sub": 0.0, "mul": 1.0, "div": 1.0}  # x + 0.0 is not x if that is -0.0


def folded(data: tuple[str, float, float], operands: list[Tensor], dtype: str) -> Tensor | None:
    """The result as a literal, if the operands are known. `data` is the function with its alpha and beta."""
    function, values = data[0], [x.value for x in operands if x.value is not None]
    if len(values) < len(operands) or (value := folding.fold(function, values, dtype)) is None:
        return None
    if dtype == "f16" and data == LOOSE_CAST and np.isinf(value).any():  # its users must see the wider value
        return None
    if function not in _MODULAR and not all(map(has_not_wrapped, operands)):
        return None
    return operands[0].graph.literal(value, dtype)


def has_not_wrapped(x: Tensor) -> bool:
    """Sizes that are held in s32 are folded as if it had no limits. A check makes that safe, unless this is false."""
    if x.dtype != "s32" or x.value is None or not folding.is_symbolic(x.value):
        return True
    sizes = [size for size in folding.sizes_of(x.value) if max(map(abs, algebra.bounds(size))) > S32.high]
    if any(abs(factor) > _LARGEST_FACTOR for size in sizes for _, factor in algebra.terms(size)):
        return False
    for size in sizes:
        room = algebra.smaller(size - int(S32.low), int(S32.high) - size)
        x.graph.require_natural(room, "the size ", size, " does not fit into 32 bits")
    return True


def simplified(function: str, operands: list[Tensor]) -> Tensor | None:
    x, y = operands[0], operands[-1]
    if _is_identity(function, y):
        return x
    if function in ("add", "mul") and _is_identity(function, x):
        return y
    if function == "where" and x.number is not None:
        return operands[1] if x.number else y
    if function == "div" and is_moderate(y) and abs(math.frexp(y.number)[0]) == 0.5:
        return x * (1 / float(y.number))
    if function in ("erf", "tanh") and (product := by_reciprocal(x)) is not x:  # as in GELU
        return product.apply(function)
    return None


def _is_identity(function: str, x: Tensor) -> bool:
    number = _IDENTITIES.get(function)
    if number is None or x.number != number:
        return False
    return not x.is_float or math.copysign(1, x.number) == math.copysign(1, number)
