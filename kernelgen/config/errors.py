"""The compiler's refusal."""

from collections.abc import Sequence


class Unsupported(ValueError):
    """A valid config cannot be built as asked. `loc` is the path of the field at fault in the request."""

    def __init__(self, loc: Sequence[str | int], msg: str, places: Sequence[Sequence[str | int]] = ()) -> None:
        """`places` has the paths of the parts of that field that are at fault, if they are known."""
        super().__init__(loc, msg)
        self.loc = tuple(loc)
        self.msg = msg
        self.places = places

    def __str__(self) -> str:
        return f"{'.'.join(map(str, self.loc))}: {self.msg}"
