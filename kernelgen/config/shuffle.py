"""The channel shuffle."""

from typing import Any, Literal

from pydantic import ConfigDict

from kernelgen.config.base import ByteType, Count, Flag, Size, refuse
from kernelgen.config.layout import Layout, stored_shape
from kernelgen.config.sized import SizedConfig
from kernelgen.signature import Argument

EXAMPLES: list[Any] = [{"op": "shuffle", "shape": [1, 116, 28, 28], "groups": 2, "layout": "nChw16c"}]


class Shuffle(SizedConfig):
    """PyTorch's channel_shuffle from src to dst, bit for bit."""

    model_config = ConfigDict(json_schema_extra={"examples": EXAMPLES})

    op: Literal["shuffle"]
    shape: tuple[Size, ...]
    """[n, c] and up to three spatial sizes, in this order for every layout."""
    groups: Count
    """Divides c."""
    dtype: ByteType = "f32"
    layout: Layout = "nchw"
    """Of src and dst. The blocked ones are `(n, ceil(c / block), spatial..., block)`."""
    inverse: Flag = False
    """Undo the shuffle, which is also its backward pass."""

    def _check(self) -> None:
        if not 2 <= len(self.shape) <= 5:
            refuse(("shape",), f"expected [n, c] and up to three spatial sizes, got a list of {len(self.shape)}")
        if self.shape[1] % self.groups:
            refuse(("groups",), f"{self.groups} groups do not divide the {self.shape[1]} channels")

    def _arguments(self) -> tuple[Argument, ...]:
        shape = stored_shape(self.layout, *self.shape)
        return Argument("src", "input", self.dtype, shape), Argument("dst", "output", self.dtype, shape)
