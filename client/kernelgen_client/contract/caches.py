"""How an s8 KV cache holds one head of one token.

A row is the head's *codes*, padded to a multiple of 16, and then one f32 *scale*:

    head = scale × H · codes

H is a Hadamard matrix of ±1 for each block of `hadamard_block` codes. Real keys have a few channels that are far larger
than the rest. H spreads each over its block, so that it does not set the scale alone.
"""

LARGEST_CODE = 127
LARGEST_HEAD = 512
SCALE_BYTES = 4


def code_count(size: int) -> int:
    return -(-size // 16) * 16


def row_bytes(size: int) -> int:
    return code_count(size) + SCALE_BYTES


def hadamard_block(size: int) -> int:
    """The largest power of two that divides the number of codes."""
    return code_count(size) & -code_count(size)
