"""Why a node cannot be translated."""

from collections.abc import Iterable, Sequence


class Refused(Exception):
    """The node is invalid or unsupported. The message says why; whoever catches it names the node."""

    def __init__(self, message: str, nodes: Sequence[int] = ()) -> None:
        """`nodes` has the numbers of those at fault, once they are known."""
        super().__init__(message)
        self.nodes = nodes


class NeedsValues(Exception):
    """The values of these small weights or inputs decide a rank, an axis or a size, and are not in the config."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = sorted(set(names))
        super().__init__(*self.names)
