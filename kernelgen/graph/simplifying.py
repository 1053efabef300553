"""What an elementwise function may become while the graph is made: a literal, an operand, or a cheaper function."""

import math

import numpy as np

from kernelgen.hardware.dtypes import S32
from kernelgen.ir import algebra, folding
from kernelgen.ir.nodes import Map
from kernelgen.ir.tensors import Tensor

_MODULAR = ("add", "sub", "mul", "neg", "where")  # these give the same whether an operand has wrapped or not
_LARGEST_FACTOR = 2**24  # an s32 formula with a larger coefficient may be meant to wrap, as a hash is
_IDENTITIES = {"add": -0.0, "sub": 0.0, "mul": 1.0, "div": 1.0}  # x + 0.0 is not x if that is -0.0


def folded(result: Map) -> Tensor | None:
    """The result as a literal, if its arguments are known."""
    values = [x.value for x in result.arguments if x.value is not None]
    if len(values) < len(result.arguments):
        return None
    value = folding.fold(result.function, values, result.dtype)
    if value is None:
        return None
    if result.function == "cast" and result.dtype == "f16" and not result.rounds and np.isinf(value).any():
        return None  # its users must see the wider value
    if result.function not in _MODULAR and not all(map(has_not_wrapped, result.arguments)):
        return None
    return result.first.builder.literal(value, result.dtype)


def has_not_wrapped(x: Tensor) -> bool:
    """Sizes that are held in s32 are folded as if it had no limits. A check makes that safe, unless this is false."""
    if x.dtype != "s32" or x.value is None or not folding.is_symbolic(x.value):
        return True
    sizes = [size for size in folding.sizes_of(x.value) if max(map(abs, algebra.bounds(size))) > S32.high]
    if any(abs(factor) > _LARGEST_FACTOR for size in sizes for _, factor in algebra.terms(size)):
        return False
    for size in sizes:
        room = algebra.smaller(size - int(S32.low), int(S32.high) - size)
        x.builder.require_natural(room, "the size ", size, " does not fit into 32 bits")
    return True


def is_moderate(x: Tensor) -> bool:
    """Whether it is a number whose reciprocal, and whose product with another such, are normal in f32."""
    return x.number is not None and x.dtype == "f32" and 2**-60 < abs(x.number) < 2**60


def simplified(result: Map) -> Tensor | None:
    """A cheaper tensor with the same bits, if there is one."""
    function = result.function
    x, y = result.arguments[0], result.arguments[-1]
    if _is_identity(function, y):
        return x
    if function in ("add", "mul") and _is_identity(function, x):
        return y
    if function == "where" and x.number is not None:
        return result.second if x.number else result.third
    if function == "div" and is_moderate(y) and abs(math.frexp(y.number)[0]) == 0.5:
        return x * (1 / float(y.number))
    return None


def _is_identity(function: str, x: Tensor) -> bool:
    number = _IDENTITIES.get(function)
    if number is None or x.number != number:
        return False
    return not x.is_float or math.copysign(1, x.number) == math.copysign(1, number)
