"""What passes and planning know beside the graph."""

from collections.abc import Collection
from typing import NamedTuple

from kernelgen.config.graph import Compression
from kernelgen.hardware.targets import Target


class PassOptions(NamedTuple):
    target: Target
    compress: Compression | None = None
    winograd: bool = True
    padding: str = "keep"
    unfused: Collection[int] = ()  # the config's nodes whose products tuning wants in steps of their own
