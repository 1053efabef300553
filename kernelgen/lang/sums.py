"""Sizes and addresses, kept as sums until they are used.

A sum has a constant, and at most one term for each level of loops. So however an address was put together, each loop
adds only its own part to it, and neighbouring addresses differ in the displacement alone.
"""

from kernelgen.lang.bounds import ANY_S64, HIGHEST, LOWEST, Bounds, of_sum
from kernelgen.lang.builder import IrBuilder, IrValue
from kernelgen.lang.spelling import wrapped

Multiple = tuple[IrValue, int]  # an s64 and its factor

# It gives the same address, in a way that LLVM does not see through until it selects instructions. Otherwise LLVM's
# strength reduction tries each way of regrouping an address's invariant terms, which doubles the time of emitting code.
OPAQUE = "llvm.strip.invariant.group.p0"


class LazySum:
    """An s64, or with a `base` an address. The arithmetic wraps, as that of s64 does."""

    __slots__ = ("base", "constant", "terms")

    def __init__(self, constant: int, terms: tuple[Multiple, ...] = (), base: IrValue | None = None) -> None:
        self.constant = constant if LOWEST <= constant <= HIGHEST else wrapped(constant, 64)
        self.terms = terms  # from the outermost level in
        self.base = base

    @property
    def bounds(self) -> Bounds:
        if self.base:
            return ANY_S64
        return _bounds(self.constant, *self.terms) if self.terms else (self.constant, self.constant)

    def shifted(self, constant: int) -> "LazySum":
        return LazySum(self.constant + constant, self.terms, self.base)

    def times(self, factor: int) -> "LazySum":
        terms = []
        for x, own in self.terms:
            if product := _wrapped(own * factor):
                terms.append((x, product))
        return LazySum(self.constant * factor, tuple(terms))

    def plus(self, other: "LazySum", builder: IrBuilder) -> "LazySum":
        if not (self.terms and other.terms):
            return LazySum(self.constant + other.constant, self.terms or other.terms, self.base)
        if self.terms[-1][0].level < other.terms[0][0].level:
            return LazySum(self.constant + other.constant, self.terms + other.terms, self.base)
        by_level = dict[int, Multiple]()
        for term in self.terms + other.terms:
            level = term[0].level
            by_level[level] = _joined(by_level[level], term, builder) if level in by_level else term
        terms = [term for _, term in sorted(by_level.items()) if term[1]]
        return LazySum(self.constant + other.constant, tuple(terms), self.base)

    @property
    def is_in_scope(self) -> bool:
        return all(x.scope.is_open for x, _ in self.terms) and (not self.base or self.base.scope.is_open)

    def computed(self, builder: IrBuilder) -> IrValue:
        if not (self.base or self.terms):
            return number(self.constant)
        total = builder.written.get((self.base, self.terms))
        if not (total and total.scope.is_open):
            total = self._address(self.base, builder) if self.base else self._total(builder)
            builder.written[self.base, self.terms] = total
        if not self.constant:
            return total
        if self.base:
            return builder.pure("ptr", f"getelementptr i8, ptr {total.name}, i64 {self.constant}", total.level)
        return _added(total, number(self.constant), builder)

    def _total(self, builder: IrBuilder) -> IrValue:
        total = _scaled(*self.terms[0], builder)
        for term in self.terms[1:]:
            total = _added(total, _scaled(*term, builder), builder)
        return total

    def _address(self, address: IrValue, builder: IrBuilder) -> IrValue:
        for x, factor in self.terms:
            if x.level > address.level and builder.rearranges:
                address = builder.pure("ptr", f"call ptr @{OPAQUE}(ptr {address.name})", address.level)
            offset = _scaled(x, factor, builder)
            text = f"getelementptr i8, ptr {address.name}, i64 {offset.name}"
            address = builder.pure("ptr", text, max(address.level, x.level))
        return address


def number(constant: int) -> IrValue:
    return IrValue("i64", str(constant), bounds=(constant, constant))


def _wrapped(factor: int) -> int:
    return factor if LOWEST <= factor <= HIGHEST else wrapped(factor, 64)


def _bounds(constant: int, *terms: Multiple) -> Bounds:
    return of_sum(constant, [(x.bounds, factor) for x, factor in terms])


def _scaled(x: IrValue, factor: int, builder: IrBuilder) -> IrValue:
    if factor == 1:
        return x
    is_shift = factor > 0 and factor.bit_count() == 1
    text = f"shl i64 {x.name}, {factor.bit_length() - 1}" if is_shift else f"mul i64 {x.name}, {factor}"
    return builder.pure("i64", text, x.level, _bounds(0, (x, factor)))


def _added(x: IrValue, y: IrValue, builder: IrBuilder) -> IrValue:
    return builder.pure("i64", f"add i64 {x.name}, {y.name}", max(x.level, y.level), _bounds(0, (x, 1), (y, 1)))


def _joined(first: Multiple, second: Multiple, builder: IrBuilder) -> Multiple:
    """One term for two of the same level. Only an equal factor is taken out, so that products stay shared."""
    (x, a), (y, b) = first, second
    if x is y:
        return x, _wrapped(a + b)
    common = a if abs(a) == abs(b) else 1
    x, y = _scaled(x, a // common, builder), _scaled(y, abs(b // common), builder)
    if b // common > 0:
        return _added(x, y, builder), common
    return builder.pure("i64", f"sub i64 {x.name}, {y.name}", x.level, _bounds(0, (x, 1), (y, -1))), common
