"""Decoding one token on compressed weights, beside a plain read of as many bytes."""

from collections.abc import Iterator

from benchmarks import read
from benchmarks.footprint import footprint
from benchmarks.problem import Problem
from benchmarks.record import Row
from benchmarks.suites import Case, compressed
from kernelgen_client import Client, Kernel
from kernelgen_client.timing import in_turns

BEYOND_CACHES = 256 << 20
CASES = [
    compressed("", 1, 4096, 4096, "u4", 128),
    compressed("", 1, 4096, 4096, "u4", 32),
    compressed("", 1, 4096, 2048, "u8", 128),
    compressed("", 1, 4096, 4096, "u4", 128, quantize=False),
    compressed("", 1, 4096, 4096, "nf4", 64, quantize=False),
]


def measure(client: Client) -> Iterator[Row]:
    return (_row(client, case) for case in CASES)


def _row(client: Client, case: Case) -> Row:
    problem = Problem(case)
    kernel = client.kernel(case.config)
    passed = sum(array.nbytes for name, array in problem.arguments.items() if name.startswith("weights"))
    size = min(passed, footprint(client, case).packed)  # bytes that packing adds earn the kernel nothing
    layers = [problem.bind(kernel)]
    layers += [kernel.bind(**problem.arguments, dst=problem.output()) for _ in range(BEYOND_CACHES // size)]
    row: Row = {"case": case.name}
    for place, chosen in (("cache", layers[:1]), ("memory", layers)):
        ours, plain = _rates(chosen, size)
        row |= {f"from {place}, GB/s": ours / 1e9, f"% of a read from {place}": 100 * ours / plain}
    return row


def _rates(layers: list[Kernel], size: int) -> tuple[float, float]:
    """Return the bytes a second of the layers in sequence, and of a plain read."""
    words = read.buffer(size * len(layers))
    times = in_turns({"layers": lambda: [layer() for layer in layers], "read": read.fastest(words)})
    return words.nbytes / times["layers"], words.nbytes / times["read"]
