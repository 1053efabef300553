"""The table of steps that a model's artifact holds, as the graph compiler writes it and `walker` runs it.

An instruction is four 32-bit words: its operation, and a, b and c. Those are mostly registers: the 64-bit words of a
*frame*, which the caller owns. `CALL` and `RUN` are followed by a count, and that many registers: an argument block.
"""

from enum import IntEnum, auto

WORDS = 4
MAX_BLOCK = 1024
JOINED_ROWS = 64  # a stream with more rows multiplies them alone: copying them would cost more than it saves
LARGEST_READ = 2**60  # so that a few sums of such numbers do not overflow
ANY_VALUE = (-(2**63), 2**63 - 1)  # the bounds of a number that is read as it is, for a message

# The first registers. The caller sets all but `detail`, `address` and `paused_at`.
# Only stored models use `fault`. `calls` counts them, for the random operators.
# `team` is null, or the runtime's `Team` that runs the kernels.
HOST = (
    "next", "frame", "image", "execute", "state", "arena", "workspace", "stepping", "calls",
    "detail", "address", "fault", "team",
    "seed",  # 0, or what `DRAW` gives in place of a random number
    "unwanted",  # a bit for each output that the caller does not need
    "patience",  # 0, or the nanoseconds after which the walker pauses, so that its caller can end the call
    "paused_at",  # the clock at the last such pause
)  # fmt: skip


class Op(IntEnum):
    STOP = 0
    SET = auto()  # a = the number whose halves are b and c
    ADD = auto()  # a = b + c. A result beyond 63 bits ends the call
    SUB = auto()
    MUL = auto()
    DIV = auto()  # rounds down, and gives 0 for a divisor of 0
    MIN = auto()
    MAX = auto()
    REQUIRE = auto()  # ends the call with the status c, unless a is 0 or, if b is 0, unless a is not negative
    READ = auto()  # a = the s64 at the address b
    CALL = auto()  # a = the function at the address b, of the block and c
    RUN = auto()  # the kernel whose record begins at the register a; b is the step's number; c is 0 or has a `Meeting`
    FETCH = auto()  # asks the caller for the weight number a, at the address b
    GROW = auto()  # a is a buffer, and a + 1 its contents: it gets room for b bytes, and keeps the first c
    JUMP = auto()  # by b words from the next instruction, if a is 0
    DRAW = auto()  # a = a random number from the system, from 0 to LARGEST_READ
