"""Runtime sizes: what a config may say about them, and the signature that follows."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, PlainSerializer, PlainValidator, TypeAdapter, model_validator

from kernelgen.config.base import MAX_SIZE, Dimension, Model, OpConfig, quoted, refuse, suggestion
from kernelgen.config.signature import Signature
from kernelgen.ir.algebra import Size, evaluate

UNBOUNDED = (0, MAX_SIZE)
MAX_HINTS = 8  # more than any op has runtime sizes


class SizeHint(Model):
    """What is known in advance about a runtime size."""

    min: Dimension = 0
    """A call with a smaller size is refused."""
    max: Dimension = MAX_SIZE
    """A call with a larger size is refused."""
    typical: Dimension | None = None
    """The value that the kernel should be fastest for. It changes no argument and refuses no call."""

    def _check(self) -> None:
        if self.max < self.min:
            refuse(("max",), f"max is {self.max}, which is below the min of {self.min}")
        if self.typical is not None and not self.min <= self.typical <= self.max:
            refuse(("typical",), f"typical is {self.typical}, which is not between {self.min} and {self.max}")


_NO_HINT = SizeHint()
_Pairs = tuple[tuple[str, SizeHint], ...]  # a dict would make the config unhashable
_BY_NAME = TypeAdapter(dict[str, SizeHint])


def _read_hints(value: object) -> _Pairs:
    if not isinstance(value, Mapping) or len(value) > MAX_HINTS:
        example = '{"m": {"max": 512, "typical": 16}}'
        refuse((), f"expected an object with an entry for each size, as in {example}, got {quoted(value)}", "dict_type")
    # An error's location repeats the name, so the name is made short and printable first.
    printable = {quoted(name)[1:-1] if isinstance(name, str) else quoted(name): hint for name, hint in value.items()}
    return tuple(sorted(_BY_NAME.validate_python(printable).items()))


def _write_hints(pairs: _Pairs) -> dict[str, Any]:
    return {name: hint.model_dump(exclude_defaults=True) for name, hint in pairs}


SizeHints = Annotated[
    _Pairs, PlainValidator(_read_hints, json_schema_input_type=dict[str, SizeHint]), PlainSerializer(_write_hints)
]


class SizedConfig(OpConfig):
    """An op whose sizes may be left to each call."""

    sizes: SizeHints = Field(default_factory=tuple)  # a factory keeps "default: []" out of the schema
    """Bounds and typical values of runtime sizes, by name, as in `{"m": {"min": 1, "max": 512, "typical": 16}}`."""

    def _derived(self) -> dict[str, Size]:
        """The runtime sizes that follow from others."""
        return {}

    def _least(self, name: str) -> int:
        """The smallest value of a runtime size for which the op is defined."""
        return 0

    @property
    def free_sizes(self) -> tuple[str, ...]:
        derived = self._derived()
        return tuple(name for name in Signature(self._arguments()).sizes if name not in derived)

    def signature(self) -> Signature:
        bounds = {name: self.bounds(name) for name in self.free_sizes if self.bounds(name) != UNBOUNDED}
        return Signature(self._arguments(), self._derived(), bounds)

    def bounds(self, name: str) -> tuple[int, int]:
        """The lowest and highest value of a runtime size that is not derived."""
        hint = self._hint(name)
        return max(hint.min, self._least(name)), hint.max

    def typical(self, size: Size, defaults: Mapping[str, int]) -> int:
        """Evaluates `size` at the typical values. A size that has none is as near its default as its bounds allow."""
        derived = self._derived()

        def value_of(name: str) -> int:
            if name in derived:
                return self.typical(derived[name], defaults)
            typical = self._hint(name).typical
            low, high = self.bounds(name)
            return min(max(defaults[name], low), high) if typical is None else typical

        return evaluate(size, value_of)

    def _hint(self, name: str) -> SizeHint:
        return dict(self.sizes).get(name, _NO_HINT)

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        hints = [(name, self._normal_hint(name, hint)) for name, hint in self.sizes]
        object.__setattr__(self, "sizes", tuple(pair for pair in hints if pair[1] != _NO_HINT))  # the model is frozen
        return self

    def _normal_hint(self, name: str, hint: SizeHint) -> SizeHint:
        """Drops the parts of a hint that say nothing, and refuses a hint that does not fit this config."""
        derived = self._derived()
        if name in derived:
            refuse(("sizes", name), f"{name} is computed from other sizes, as {derived[name]}; describe those instead")
        if name not in self.free_sizes:
            advice = suggestion(name, [*self.free_sizes]) if self.free_sizes else "it has none: no size is null"
            refuse(("sizes", name), f"not a runtime size of this config; {advice}", "extra_forbidden")
        least = self._least(name)
        for part, value in (("max", hint.max), ("typical", hint.typical)):
            if value is not None and value < least:
                refuse(("sizes", name, part), f"{part} is {value}, and this config needs {name} to be {least} or more")
        only_one = max(hint.min, least) == hint.max
        return SizeHint(
            min=hint.min if hint.min > least else 0, max=hint.max, typical=None if only_one else hint.typical
        )
