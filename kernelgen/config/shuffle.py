"""The channel shuffle."""

from typing import Any, Literal

from pydantic import ConfigDict

from kernelgen.config.base import ByteType, Count, Dimension, Flag, dim, refuse
from kernelgen.config.layout import Layout, stored_shape
from kernelgen.config.signature import Argument
from kernelgen.config.sized import SizedConfig

SPATIAL_NAMES = "dhw"  # the last spatial size is always w

EXAMPLES: list[Any] = [{"op": "shuffle", "shape": [1, 116, 28, 28], "groups": 2, "layout": "nChw16c"}]


class Shuffle(SizedConfig):
    """PyTorch's channel_shuffle from src to dst, bit for bit."""

    model_config = ConfigDict(json_schema_extra={"examples": EXAMPLES})

    op: Literal["shuffle"]
    shape: tuple[Dimension | None, ...]
    """[n, c] and up to three spatial sizes, in this order for every layout. All but c may be null."""
    groups: Count
    """Divides c."""
    dtype: ByteType = "f32"
    layout: Layout = "nchw"
    """Of src and dst. The blocked ones are `(n, ceil(c / block), spatial..., block)`."""
    inverse: Flag = False
    """Undo the shuffle, which is also its backward pass."""

    @property
    def channels(self) -> int:
        if self.shape[1] is None:
            refuse(("shape", 1), "c cannot be null, since the kernel's permutation is built for it; the others can")
        return self.shape[1]

    @property
    def spatial(self) -> dict[str, int | None]:
        """The spatial sizes, by the names that they have if they are null."""
        sizes = self.shape[2:]
        return dict(zip(SPATIAL_NAMES[len(SPATIAL_NAMES) - len(sizes) :], sizes, strict=True))

    def _check(self) -> None:
        if not 2 <= len(self.shape) <= 5:
            refuse(("shape",), f"expected [n, c] and up to three spatial sizes, got a list of {len(self.shape)}")
        if self.channels % self.groups:
            refuse(("groups",), f"{self.groups} groups do not divide the {self.channels} channels")

    def _arguments(self) -> tuple[Argument, ...]:
        spatial = (dim(size, name) for name, size in self.spatial.items())
        shape = stored_shape(self.layout, dim(self.shape[0], "n"), self.channels, *spatial)
        return Argument("src", "input", self.dtype, shape), Argument("dst", "output", self.dtype, shape)
