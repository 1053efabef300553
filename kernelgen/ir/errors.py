"""Why a node cannot be translated."""

from collections.abc import Iterable


class Refused(Exception):
    """The node is invalid or unsupported. The message says why; whoever catches it names the node."""


class NeedsValues(Exception):
    """The values of these small weights or inputs decide a rank, an axis or a size, and are not in the config."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = sorted(set(names))
        super().__init__(*self.names)
