"""What the caller of a model must check before the walker runs, and what the walker's statuses mean.

A *frame* is the 64-bit registers of one call. The manifest's `model` says which hold the inputs' sizes and addresses.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

Described = Mapping[str, Any]  # an input or an output, as the manifest has it
BoundSizes = dict[int, tuple[str, Any]]  # by its register: the input that gave a free size, and that size
# A message of texts, sizes and shapes; and the name of a free size, if the fault is that it has two values.
ShapeFault = tuple[tuple[Any, ...], str | None]
PEERS_ARE_EQUAL = "peers"  # a case: that tokens and masks whose sizes meet have one shape, whatever their names
SPARABLE_OUTPUTS = 60  # the first so many have a bit in the register `unwanted`. Later ones are always computed

# A stream reserves room for so many tokens. As that is no power of two, its heads fall into different sets of the TLB.
RESERVED_TOKENS = 2**17 + 64
TOKENS_UNIT = 64  # its capacity is always a multiple of this


class WalkStatus:
    """A positive status is the number of a failed check, counted from 1."""

    DONE = 0
    NO_MEMORY = -1
    OVERFLOW = -2
    PAUSED = -3  # so that the caller can end the call, or time the step `detail`. Call again to go on
    WANTS_WEIGHT = -4  # put the weight `detail` at `address`, and call again
    REFUSED = -5  # by the kernel of the step `detail`
    WAITS = -6  # for other frames, in front of a product. No caller sees it


FAILURES = {
    WalkStatus.NO_MEMORY: "cannot allocate the memory that the model needs for these inputs",
    WalkStatus.OVERFLOW: "with these inputs, a size is too large",
    WalkStatus.REFUSED: "a kernel refuses its sizes",
}


def describe_node(config: Mapping[str, Any], index: int) -> str:
    node = config["nodes"][index]
    return f"{node['op']} {node['name']!r}" if node.get("name") else f"{node['op']} #{index}"


def check_message(manifest: Mapping[str, Any], check: Mapping[str, Any]) -> list[str | int]:
    """The parts of a failed check's message. A number stands for the content of that register."""
    return [describe_node(manifest["config"], check["node"]), ": ", *check["message"]]


def _when_true(condition: Any) -> Iterable[None]:
    return (None,) if condition else ()


def shape_faults(
    inputs: Sequence[Described],
    shapes: Sequence[Any],
    bound: BoundSizes,
    when: Callable[[Any], Iterable[None]] = _when_true,
    rank_of: Callable[[Any], Any] = len,
) -> Iterator[ShapeFault]:
    """Checks the inputs' shapes, and adds their free sizes to `bound`. The first fault must end the call.

    The compiler passes its own `when`, and so gets every fault, inside the branch that the fault takes.
    """
    for given, shape in zip(inputs, shapes, strict=True):
        name, declared = given["name"], given["shape"]
        rank = rank_of(shape)
        for _ in when((rank < len(declared)) | (rank > len(declared))):
            yield _wrong_shape(given, shape)
        differs = False
        for axis, expected in enumerate(declared):
            if isinstance(expected, int):
                size = shape[axis]
                differs = (size < expected) | (size > expected) | differs
        for _ in when(differs):
            yield _wrong_shape(given, shape)
        for axis, free in enumerate(declared):
            if isinstance(free, int):
                continue
            size = shape[axis]
            low, high = free["bounds"]
            for _ in when((size < low) | (size > high)):
                yield (*_size_is(name, free, size), f", and must be from {low} to {high}"), None
            if free["register"] not in bound:
                bound[free["register"]] = name, size
                continue
            other, before = bound[free["register"]]
            for _ in when((size < before) | (size > before)):
                yield (*_size_is(name, free, size), " here, and ", before, f" in {other!r}"), free["name"]


def _wrong_shape(given: Described, shape: Any) -> ShapeFault:
    expected = ", ".join(str(size) if isinstance(size, int) else size["name"] for size in given["shape"])
    return (f"input {given['name']!r}", f": expected the shape [{expected}]", ", got ", shape), None


def _size_is(name: str, free: Described, size: Any) -> tuple[Any, ...]:
    return f"input {name!r}", f": {free['name']}", " is ", size
