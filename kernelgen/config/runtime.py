"""The client's own native code, which is requested like a kernel."""

from typing import Annotated, Literal

from kernelgen.config.base import WHOLE, OpConfig


class RuntimeConfig(OpConfig):
    """The thread pool and call entry that the Python client loads once. It has no arguments."""

    op: Literal["runtime"]
    abi: Annotated[Literal[1], WHOLE]
    """The version of the C ABI that the client speaks."""
