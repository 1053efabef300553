"""The levels of accuracy that a product of floats may be asked for."""

from typing import Annotated, Literal, get_args

from kernelgen.config.base import spelled

Precision = Literal["highest", "high", "medium", "low"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)  # the most accurate first
PrecisionField = Annotated[Precision, spelled(Precision)]
