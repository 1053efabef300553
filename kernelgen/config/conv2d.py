"""The two-dimensional convolution."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter

from kernelgen.config.base import WHOLE, AnyType, BiasType, Count, Dimension, dim, quoted, refuse, spelled
from kernelgen.config.layout import Layout, stored_shape
from kernelgen.config.operand import Operand, OperandField, from_type_name
from kernelgen.config.product import LONGEST_EXACT, ProductConfig
from kernelgen.config.signature import Argument
from kernelgen.hardware.dtypes import DTYPES
from kernelgen.ir.algebra import Size, size_of

MAX_WINDOW = 2**15
_LEADING_FIELDS = ("op", "shape", "out_channels", "kernel", "stride", "dilation", "padding", "groups")

WindowSize = Annotated[int, Field(ge=1, le=MAX_WINDOW), WHOLE]
Margin = Annotated[int, Field(ge=0, le=MAX_WINDOW), WHOLE]
Algorithm = Literal[
    "auto", "direct", "winograd_2x3", "winograd_4x3", "winograd_1d_6", "winograd_1d_8", "winograd_1d_10"
]
POINTS_1D = {"winograd_1d_6": 6, "winograd_1d_8": 8, "winograd_1d_10": 10}
MOST_TAPS_1D = 32


def _repeated(item: Any, length: int, forms: str) -> BeforeValidator:
    """Lets a tuple of this length be given as one number, or as a pair."""
    single = TypeAdapter(item)

    def expand(value: object) -> object:
        if not isinstance(value, list | tuple):
            return (single.validate_python(value),) * length
        if len(value) not in (2, length):
            refuse((), f"expected {forms}, got a list of {len(value)}", "wrong_length")
        return tuple(value) * (length // len(value))

    return BeforeValidator(expand, json_schema_input_type=item | Annotated[list[item], Field(max_length=length)])


def _four_sizes(value: object) -> object:
    if not isinstance(value, list | tuple) or len(value) != 4:
        refuse((), f"expected [n, c, h, w], got {quoted(value)}", "wrong_length")
    return value


def _const_by_default(value: object) -> object:
    fields = from_type_name(value)
    return {"const": True, **fields} if isinstance(fields, Mapping) else fields


ConstOperand = Annotated[Operand, BeforeValidator(_const_by_default, json_schema_input_type=Operand | AnyType)]
Window = Annotated[tuple[WindowSize, WindowSize], _repeated(WindowSize, 2, "a number or [h, w]")]
Padding = Annotated[
    tuple[Margin, Margin, Margin, Margin], _repeated(Margin, 4, "a number, [h, w] or [top, left, bottom, right]")
]

EXAMPLES: list[Any] = [
    {
        "op": "conv2d", "shape": [None, 64, 56, 56], "out_channels": 64, "kernel": 3, "padding": 1,
        "layout": "nhwc", "bias": "f32", "post_ops": [{"op": "relu"}],
    },
    {
        "op": "conv2d", "shape": [1, 32, None, None], "out_channels": 64, "kernel": 3, "stride": 2, "layout": "nhwc",
        "src": {"dtype": "u8", "scale": "tensor", "zero_point": "tensor"},
        "weights": {"dtype": "s8", "scale": "channel"},
        "dst": {"dtype": "u8", "scale": "tensor", "zero_point": "tensor"},
        "sizes": {"h": {"typical": 112}, "w": {"typical": 112}},
    },
]  # fmt: skip


class Conv2d(ProductConfig):
    """PyTorch's conv2d of the operands' real values, then post-ops and the store as in matmul."""

    model_config = ConfigDict(json_schema_extra={"examples": EXAMPLES})

    op: Literal["conv2d"]
    shape: Annotated[
        tuple[Dimension | None, Dimension, Dimension | None, Dimension | None], BeforeValidator(_four_sizes)
    ]
    """The input's [n, c, h, w], in this order for every layout. n, h and w may be null, to take them from each call."""
    out_channels: Dimension
    kernel: Window
    """A number or [h, w]."""
    stride: Window = (1, 1)
    """A number or [h, w]."""
    dilation: Window = (1, 1)
    """A number or [h, w]."""
    padding: Padding = (0, 0, 0, 0)
    """The real zeros around the input: a number, [h, w] or [top, left, bottom, right]."""
    groups: Count = 1
    """Divides both channel counts."""
    src: OperandField = Operand()
    """The images: a float type of 8 bits or more, s8 or u8."""
    weights: ConstOperand = Operand(const=True)
    """`(out_channels, c / groups, kh, kw)`, always const. An integer src needs integer weights."""
    dst: OperandField = Operand()
    """The result: any type of 8 bits or more."""
    bias: BiasType | None = None
    """The type of the argument `bias`, `(out_channels,)`, if there is to be one."""
    layout: Layout = "nchw"
    """Of src, dst and full post-op arguments. The blocked ones are `(n, ceil(c / block), h, w, block)`."""
    algorithm: Annotated[Algorithm, spelled(Algorithm)] = "auto"
    """Winograd needs stride 1, one group, and a plain 3×3 kernel or, for `1d`, one row. Bytes and `1d` need nhwc."""

    @property
    def channels(self) -> int:
        return self.shape[1]

    @property
    def hw(self) -> tuple[Size, Size]:
        """The input's height and width."""
        return size_of(self.shape[2], "h"), size_of(self.shape[3], "w")

    @property
    def out_hw(self) -> tuple[Size, Size]:
        """The output's height and width."""
        height, width = (
            (size - smallest) // stride + 1
            for size, smallest, stride in zip(self.hw, self._smallest_hw, self.stride, strict=True)
        )
        return height, width

    @property
    def _smallest_hw(self) -> tuple[int, int]:
        """The input size that one window covers after padding. It is negative if the padding alone is larger."""
        top, left, bottom, right = self.padding
        height, width = self._reach
        return height - top - bottom, width - left - right

    @property
    def _reach(self) -> tuple[int, ...]:
        return tuple(dilation * (size - 1) + 1 for size, dilation in zip(self.kernel, self.dilation, strict=True))

    def canonical(self) -> dict[str, Any]:
        fields = super().canonical()
        fields.get("weights", {}).pop("const", None)
        # Pydantic puts the inherited fields first. For a reader, they go between the geometry and the layout.
        first = {name: fields[name] for name in _LEADING_FIELDS if name in fields}
        last = {name: fields.pop(name) for name in ("layout", "algorithm") if name in fields}
        return first | fields | last

    def _derived(self) -> dict[str, Size]:
        named = zip(("out_h", "out_w"), self.out_hw, strict=True)
        return {name: size for name, size in named if not isinstance(size, int)}

    def _least(self, name: str) -> int:
        height, width = self._smallest_hw
        return max({"h": height, "w": width}.get(name, 0), 0)

    def _check(self) -> None:
        by_weights = ("tensor", "channel")
        self.src.restrict("src", scale=("tensor",), zero_point=("tensor",))
        self.weights.restrict("weights", "const", "scale_dtype", scale=by_weights, zero_point=by_weights)
        if not self.weights.const:
            refuse(("weights", "const"), "a convolution's weights are always const")
        self._refuse_4_bits(self.op)
        self._check_types()
        for name, channels in (("input", self.shape[1]), ("output", self.out_channels)):
            if channels % self.groups:
                refuse(("groups",), f"{self.groups} groups do not divide the {channels} {name} channels")
        for axis, size, smallest, reach in zip(
            ("height", "width"), self.shape[2:], self._smallest_hw, self._reach, strict=True
        ):
            if size is not None and size < smallest:
                padded = size + reach - smallest
                refuse(("kernel",), f"the window spans {reach}, more than the padded input's {axis} of {padded}")
        if self.algorithm.startswith("winograd"):
            self._check_winograd()
        self._check_post_ops(rows=False, strided=False)

    def unmet_needs(self, algorithm: str) -> dict[str, object]:
        """Returns the fields that rule out one of Winograd's algorithms, each with what that needs of it."""
        is_1d, is_integer = algorithm in POINTS_1D, DTYPES[self.src.dtype].is_integer
        needs: dict[str, object] = {"stride": (1, 1), "groups": 1}
        if not is_1d:
            needs = {"kernel": (3, 3), "dilation": (1, 1)} | needs
        if is_1d or is_integer:
            needs["layout"] = "nhwc"
        unmet = {name: needed for name, needed in needs.items() if getattr(self, name) != needed}
        if is_1d and (self.kernel[0] != 1 or not 2 <= self.kernel[1] <= MOST_TAPS_1D):
            unmet["kernel"] = f"(1, 2) to (1, {MOST_TAPS_1D})"
        if is_1d and any(self.padding[::2]):
            unmet["padding"] = "only on the left and the right"
        if is_integer and (is_1d or 9 * self.channels > LONGEST_EXACT):
            unmet["src"] = "of a float type"
        return unmet

    def _check_winograd(self) -> None:
        for name, needed in self.unmet_needs(self.algorithm).items():
            given = self.src.dtype if name == "src" else getattr(self, name)
            refuse((name,), f"{self.algorithm} needs {name} {needed}, not {given}; use algorithm auto or direct")

    def _arguments(self) -> tuple[Argument, ...]:
        n, channels, height, width = self.shape
        image = stored_shape(self.layout, dim(n, "n"), channels, dim(height, "h"), dim(width, "w"))
        out_hw = (
            size if isinstance(size, int) else name for size, name in zip(self.out_hw, ("out_h", "out_w"), strict=True)
        )
        output = stored_shape(self.layout, dim(n, "n"), self.out_channels, *out_hw)
        inputs = [
            self.src.argument("src", "input", image),
            self.weights.argument("weights", "const", (self.out_channels, channels // self.groups, *self.kernel)),
        ]
        return self._in_order(inputs, {"tensor": (), "channel": (self.out_channels,)}, output)
