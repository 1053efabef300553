"""The two-dimensional convolution."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter

from kernelgen.config.base import WHOLE, BiasType, Count, OpConfig, Size, dim, quoted, refuse, spelled
from kernelgen.config.layout import Layout, stored_shape
from kernelgen.config.operand import Shape
from kernelgen.config.post_ops import PostOps, check_post_ops, has_sum, in_place_arguments, post_op_arguments
from kernelgen.signature import Argument, Role, Signature

MAX_WINDOW = 2**15

Step = Annotated[int, Field(ge=1, le=MAX_WINDOW), WHOLE]
Margin = Annotated[int, Field(ge=0, le=MAX_WINDOW), WHOLE]
Algorithm = Literal["auto", "direct", "winograd_2x3", "winograd_4x3"]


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


Window = Annotated[tuple[Step, Step], _repeated(Step, 2, "a number or [h, w]")]
Padding = Annotated[
    tuple[Margin, Margin, Margin, Margin], _repeated(Margin, 4, "a number, [h, w] or [top, left, bottom, right]")
]

EXAMPLES: list[Any] = [
    {
        "op": "conv2d", "shape": [None, 64, 56, 56], "out_channels": 64, "kernel": 3, "padding": 1,
        "layout": "nhwc", "bias": "f32", "post_ops": [{"op": "relu"}],
    },
]  # fmt: skip


class Conv2d(OpConfig):
    """PyTorch's conv2d in f32, then post-ops. `weights`, `(out_channels, c / groups, kh, kw)`, is always const."""

    model_config = ConfigDict(json_schema_extra={"examples": EXAMPLES})

    op: Literal["conv2d"]
    shape: Annotated[tuple[Size | None, Size, Size, Size], BeforeValidator(_four_sizes)]
    """The input's [n, c, h, w], in this order for every layout. n may be null, to take it from each call."""
    out_channels: Size
    kernel: Window
    """A number or [h, w]."""
    stride: Window = (1, 1)
    """A number or [h, w]."""
    dilation: Window = (1, 1)
    """A number or [h, w]."""
    padding: Padding = (0, 0, 0, 0)
    """The zeros around the input: a number, [h, w] or [top, left, bottom, right]."""
    groups: Count = 1
    """Divides both channel counts."""
    bias: BiasType | None = None
    """The type of the argument `bias`, `(out_channels,)`, if there is to be one."""
    post_ops: PostOps = ()
    layout: Layout = "nchw"
    """Of src, dst and full post-op arguments. The blocked ones are `(n, ceil(c / block), h, w, block)`."""
    algorithm: Annotated[Algorithm, spelled(Algorithm)] = "auto"
    """Winograd needs a 3×3 kernel, stride 1, dilation 1 and one group."""

    @property
    def out_hw(self) -> tuple[int, int]:
        height, width = (
            (padded - reach) // stride + 1
            for padded, reach, stride in zip(self._padded_hw, self._reach, self.stride, strict=True)
        )
        return height, width

    @property
    def _padded_hw(self) -> tuple[int, int]:
        top, left, bottom, right = self.padding
        return top + self.shape[2] + bottom, left + self.shape[3] + right

    @property
    def _reach(self) -> tuple[int, ...]:
        return tuple(dilation * (size - 1) + 1 for size, dilation in zip(self.kernel, self.dilation, strict=True))

    def _check(self) -> None:
        for name, channels in (("input", self.shape[1]), ("output", self.out_channels)):
            if channels % self.groups:
                refuse(("groups",), f"{self.groups} groups do not divide the {channels} {name} channels")
        if min(self.out_hw) < 1:
            refuse(("kernel",), f"the window spans {self._reach}, more than the padded input's {self._padded_hw}")
        if self.algorithm.startswith("winograd"):
            for name, needed in (("kernel", (3, 3)), ("stride", (1, 1)), ("dilation", (1, 1)), ("groups", 1)):
                if (given := getattr(self, name)) != needed:
                    refuse(
                        (name,), f"{self.algorithm} needs {name} {needed}, not {given}; use algorithm auto or direct"
                    )
        check_post_ops(self.post_ops, self.signature(post_ops=False).arguments, rows=False, strided=False)

    def signature(self, *, post_ops: bool = True) -> Signature:
        n, (channels, height, width) = dim(self.shape[0], "n"), self.shape[1:]
        output = stored_shape(self.layout, n, self.out_channels, *self.out_hw)
        shapes: dict[str, Shape] = {"tensor": (), "channel": (self.out_channels,), "full": output}
        role: Role = "inout" if has_sum(self.post_ops) else "output"
        arguments = (
            Argument("src", "input", "f32", stored_shape(self.layout, n, channels, height, width)),
            Argument("weights", "const", "f32", (self.out_channels, channels // self.groups, *self.kernel)),
            *([Argument("bias", "input", self.bias, shapes["channel"])] if self.bias else []),
            *post_op_arguments(self.post_ops if post_ops else (), shapes),
            Argument("dst", role, "f32", output, may_alias=in_place_arguments(self.post_ops, "f32")),
        )
        return Signature(arguments)
