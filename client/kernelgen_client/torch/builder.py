"""Writes the nodes of a `graph` config, with Python's operators on its values."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

OPSET = {"": 21, "pytorch": 1}
# Each type's name in a config, and ONNX's number for it.
TYPES = {
    torch.float32: ("f32", 1), torch.uint8: ("u8", 2), torch.int8: ("s8", 3), torch.int16: ("s16", 5),
    torch.int32: ("s32", 6), torch.int64: ("s64", 7), torch.bool: ("bool", 9), torch.float16: ("f16", 10),
    torch.float64: ("f64", 11), torch.bfloat16: ("bf16", 16),
}  # fmt: skip
END = 2**63 - 1  # of any axis
Shape = tuple[int | None, ...]  # None for a size that is left to each call


class Untranslatable(Exception):
    """An op must stay in PyTorch, for the reason in the message."""


def precise(dtype: torch.dtype) -> torch.dtype:
    """Return the type in which PyTorch computes with this one."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


class OnnxValue:
    """A tensor of the config. Only an op's arguments know their shape. `is_number` marks a scalar such as a size."""

    def __init__(self, graph: "Builder", name: str, dtype: torch.dtype, shape: Shape = (), *, is_number: bool = False):
        self.graph = graph
        self.name = name
        self.dtype = dtype
        self.shape = shape
        self.is_number = is_number

    @property
    def rank(self) -> int:
        return len(self.shape)

    def axis(self, dim: int) -> int:
        if not self.rank:
            raise Untranslatable("it works along an axis of a tensor that has none")
        return dim % self.rank

    def size(self, dim: int) -> Any:
        """Return an int if the size is fixed, and otherwise a value."""
        return self.measured(self.axis(dim)) if self.shape[dim] is None else self.shape[dim]

    def measured(self, axis: int) -> "OnnxValue":
        return self.apply("Shape", dtype=torch.int64).apply("Gather", axis)

    def sizes(self) -> list[Any]:
        return list(map(self.size, range(self.rank)))

    def apply(self, op: str, *more: Any, **attributes: Any) -> "OnnxValue":
        """Numbers among the further inputs take this value's type, and lists are sizes."""
        return self.graph.op(op, self, *more, **attributes)

    def to(self, dtype: torch.dtype) -> "OnnxValue":
        result = self if dtype == self.dtype else self.apply("Cast", dtype=dtype, to=TYPES[dtype][1])
        result.shape = self.shape
        return result

    def precise(self) -> "OnnxValue":
        return self.to(precise(self.dtype))

    def reshape(self, sizes: Sequence[Any]) -> "OnnxValue":
        return self.apply("Reshape", list(sizes), allowzero=1)

    def expand(self, sizes: Sequence[Any]) -> "OnnxValue":
        return self.apply("Expand", list(sizes))

    def permute(self, axes: Sequence[int]) -> "OnnxValue":
        return self if list(axes) == sorted(axes) else self.apply("Transpose", perm=list(axes))

    def unsqueeze(self, *axes: int) -> "OnnxValue":
        return self.apply("Unsqueeze", list(axes)) if axes else self

    def slice(self, axis: int, start: Any, end: Any, step: int = 1) -> "OnnxValue":
        return self.apply("Slice", [start], [end], [axis], [step])

    def where(self, yes: Any, no: Any) -> "OnnxValue":
        dtype = (yes if isinstance(yes, OnnxValue) else no).dtype
        return self.apply("Where", self.graph.cast(yes, dtype), self.graph.cast(no, dtype), dtype=dtype)

    def _with(self, op: str, left: Any, right: Any, dtype: torch.dtype | None = None) -> "OnnxValue":
        return self.graph.op(op, *(self.graph.cast(x, self.dtype) for x in (left, right)), dtype=dtype)

    def __add__(self, other: Any) -> "OnnxValue":
        return self._with("Add", self, other)

    def __sub__(self, other: Any) -> "OnnxValue":
        return self._with("Sub", self, other)

    def __rsub__(self, other: Any) -> "OnnxValue":
        return self._with("Sub", other, self)

    def __mul__(self, other: Any) -> "OnnxValue":
        return self._with("Mul", self, other)

    def __truediv__(self, other: Any) -> "OnnxValue":
        """Integers round towards zero."""
        return self._with("Div", self, other)

    def __rtruediv__(self, other: Any) -> "OnnxValue":
        return self._with("Div", other, self)

    def __lt__(self, other: Any) -> "OnnxValue":
        return self._with("Less", self, other, torch.bool)

    def __le__(self, other: Any) -> "OnnxValue":
        return self._with("LessOrEqual", self, other, torch.bool)

    def __gt__(self, other: Any) -> "OnnxValue":
        return self._with("Less", other, self, torch.bool)

    def __ge__(self, other: Any) -> "OnnxValue":
        return self._with("LessOrEqual", other, self, torch.bool)

    def eq(self, other: Any) -> "OnnxValue":
        return self._with("Equal", self, other, torch.bool)

    def __and__(self, other: Any) -> "OnnxValue":
        return self._with("And" if self.dtype == torch.bool else "BitwiseAnd", self, other)

    def __or__(self, other: Any) -> "OnnxValue":
        return self._with("Or" if self.dtype == torch.bool else "BitwiseOr", self, other)

    def __xor__(self, other: Any) -> "OnnxValue":
        return self._with("Xor" if self.dtype == torch.bool else "BitwiseXor", self, other)

    def __invert__(self) -> "OnnxValue":
        return self.apply("Not" if self.dtype == torch.bool else "BitwiseNot")

    def __neg__(self) -> "OnnxValue":
        return self.apply("Neg")

    def __bool__(self) -> NoReturn:
        raise Untranslatable("one of its settings is left to each call")

    __radd__ = __add__
    __rmul__ = __mul__
    __index__ = __float__ = __bool__


def _plain(setting: Any) -> Any:
    """Convert an attribute or a constant to what JSON can hold."""
    if isinstance(setting, list | tuple):
        return list(map(_plain, setting))
    if isinstance(setting, float) and not math.isfinite(setting):
        return str(setting)
    return setting if isinstance(setting, float | str) else int(setting)


class Builder:
    """The op that is being translated has `count` results, the first of which has this `dtype` and `shape`."""

    def __init__(self) -> None:
        self.nodes: list[dict[str, Any]] = []
        self.constants: dict[str, dict[str, Any]] = {}
        self.dtype: torch.dtype = torch.float32
        self.shape: Shape = ()
        self.count = 1

    def op(self, op: str, *inputs: Any, dtype: torch.dtype | None = None, **attributes: Any) -> OnnxValue:
        return self.results(1, op, *inputs, dtype=dtype, **attributes)[0]

    def results(
        self, count: int, op: str, *inputs: Any, dtype: torch.dtype | None = None, **attributes: Any
    ) -> list[OnnxValue]:
        """Add a node with `count` results. They have the first input's type, unless `dtype` is given."""
        domain, _, op = op.rpartition(".")
        first = inputs[0].dtype
        names = ["" if x is None else self._input(x, first).name for x in inputs]
        stem = f"%{len(self.nodes)}"
        outputs = [stem] if count == 1 else [f"{stem}.{index}" for index in range(count)]
        node: dict[str, Any] = {"op": op, "inputs": names, "outputs": outputs}
        if domain:
            node["domain"] = domain
        if attributes:
            node["attributes"] = {name: _plain(x) for name, x in attributes.items()}
        self.nodes.append(node)
        return [OnnxValue(self, name, dtype or first) for name in outputs]

    def _input(self, x: Any, dtype: torch.dtype) -> OnnxValue:
        if not isinstance(x, list):
            return x if isinstance(x, OnnxValue) else self.cast(x, dtype)
        if not any(isinstance(size, OnnxValue) for size in x):
            return self._constant(x, [len(x)], torch.int64)
        parts = (size.unsqueeze(0) if isinstance(size, OnnxValue) else self._input([size], dtype) for size in x)
        return self.op("Concat", *parts, axis=0)

    def cast(self, x: Any, dtype: torch.dtype) -> OnnxValue:
        """Return a value or a Python number as a value of this type."""
        if isinstance(x, OnnxValue):
            return x.to(dtype)
        if isinstance(x, complex):
            raise Untranslatable("it has a complex number")
        if dtype.is_floating_point:
            return self._constant([float(x)], [], dtype)
        if dtype != torch.bool and not torch.iinfo(dtype).min <= x <= torch.iinfo(dtype).max:
            raise Untranslatable(f"{dtype} cannot hold its number {x}")
        return self._constant([bool(x) if dtype == torch.bool else int(x)], [], dtype)

    def _constant(self, values: Sequence[Any], shape: list[int], dtype: torch.dtype) -> OnnxValue:
        fields = {"dtype": TYPES[dtype][0], "shape": shape, "values": _plain(values)}
        known = self.constants.setdefault(repr(fields), {"name": f"%c{len(self.constants)}", **fields})
        return OnnxValue(self, known["name"], dtype, tuple(shape))

    def range(self, end: Any, start: Any = 0, step: int = 1) -> OnnxValue:
        return self.op("Range", *(self.cast(x, torch.int64) for x in (start, end, step)))
