"""What an operator's translation sees of its node, and the table that the translations are in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import numpy as np

from kernelgen.config.graph import Body, Node, Values
from kernelgen.graph.cases import Cases
from kernelgen.graph.values import known_integers
from kernelgen.ir.errors import Refused
from kernelgen.ir.folding import NUMPY_TYPES
from kernelgen.ir.tensors import GraphBuilder, Tensor
from kernelgen.ir.views import expand

F = TypeVar("F", bound=Callable[..., Any])
Item = Any  # a tensor; a sequence, as in `sequences.py`; or None for an optional that is absent
# By ONNX's numbers for them.
TYPES = {
    1: "f32", 2: "u8", 3: "s8", 4: "u16", 5: "s16", 6: "s32", 7: "s64", 9: "bool", 10: "f16", 11: "f64", 12: "u32",
    13: "u64", 16: "bf16",
}  # fmt: skip
# Each takes the call and the inputs. It gives a tensor, a tuple of results, or NotImplemented for ONNX's function body.
OPERATORS: dict[str, Callable[..., Any]] = {}


class RunBody(Protocol):
    def __call__(self, body: Body, inputs: Sequence[Item], opset: Mapping[str, int] | None = None) -> list[Item]: ...


def operator(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def literal(builder: GraphBuilder, given: Values) -> Tensor:
    numbers = [float(x) if isinstance(x, str) else x for x in given.values]
    array = np.array(numbers, np.float64 if "f" in given.dtype else NUMPY_TYPES[given.dtype])
    if array.size == 1:
        return expand(builder.literal(array.reshape((1,) * len(given.shape)), given.dtype), given.shape)
    return builder.literal(array.reshape(given.shape), given.dtype)


@dataclass
class Call:
    cases: Cases
    node: Node
    opsets: Mapping[str, int]
    run: RunBody
    attributes: dict[str, Any] = field(default_factory=dict)  # checked, and with their defaults

    @property
    def builder(self) -> GraphBuilder:
        return self.cases.builder

    @property
    def opset(self) -> int:
        return self.opsets.get("", 0)

    def __getitem__(self, name: str) -> Any:
        """Gives None for an attribute that is absent and has no default."""
        return self.attributes.get(name)

    def get(self, name: str, default: Any) -> Any:
        return self.attributes.get(name, default)

    def choice(self, name: str, options: Mapping[Any, Any] | Sequence[Any], default: Any = None) -> Any:
        value = self.get(name, default)
        if value not in options:
            raise Refused(f"its {name} is {value!a}, and not one of {', '.join(map(str, options))}")
        return options[value] if isinstance(options, Mapping) else value

    def dtype(self, name: str, default: str | None = None) -> str:
        dtype = TYPES.get(self[name]) if self[name] else default
        if dtype is None:
            raise Refused(f"its {name} is ONNX's type {self[name]}, which is not supported")
        return dtype

    def integers(self, name: str, given: Tensor | None) -> list[int] | None:
        """Reads a list that is an attribute in early opsets, and an input in later ones."""
        if given:
            return known_integers(given, name)
        return None if self[name] is None else list(self[name])

    def wants(self, output: int) -> bool:
        """True if the node has this optional output."""
        return any(self.node.outputs[output : output + 1])
