"""The two operands of a product, and the error that rounding their products may cause."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kernelgen.config import Operand
from kernelgen.config.product import ProductConfig
from kernelgen.hardware.dtypes import DTYPES
from kernelgen.reference.bounds import EPS, TINY
from kernelgen.reference.epilogue import Reader
from kernelgen.reference.formats import Array


@dataclass(frozen=True)
class Factor:
    stored: Array
    scale: Array | None
    zero_point: Array | None

    @staticmethod
    def of(name: str, operand: Operand, stored: Array, read: Reader) -> "Factor":
        scale = read(f"{name}_scale", operand.scale) if operand.scale else None
        zero_point = read(f"{name}_zero_point", operand.zero_point) if operand.zero_point else None
        return Factor(stored, scale, zero_point)

    def real(self) -> Array:
        return self.scaled(self.stored if self.zero_point is None else self.stored - self.zero_point)

    def magnitude(self) -> Array:
        """A kernel may take the zero point off after the sum, and so round values of this size."""
        return abs(self.scaled(abs(self.stored) + (0 if self.zero_point is None else abs(self.zero_point))))

    def scaled(self, values: Array) -> Array:
        return values if self.scale is None else values * self.scale


def sums_are_exact(config: ProductConfig) -> bool:
    return DTYPES[config.src.dtype].is_integer and not (config.src.scale or config.weights.scale)


def rounds(config: ProductConfig) -> bool:
    """Whether the config's `precision` lets a kernel round the operands."""
    return config.precision != "highest" and DTYPES[config.src.dtype].is_float


def rounding_error(multiply: Callable[[Array, Array], Array], src: Factor, weights: Factor) -> Array:
    """Eight roundings of the product of the magnitudes, which covers applying the scales apart or as their product."""
    error = 8 * EPS * multiply(src.magnitude(), weights.magnitude())
    return np.asarray(error + np.where(error > 0, TINY, 0))
