"""How LLVM's IR spells types, numbers and bytes."""

import ctypes
import struct
from functools import cache

from kernelgen.hardware.dtypes import F32, F64, POINTER, DType

_NAMED_TYPES = {F32: "float", F64: "double", POINTER: "ptr"}
_ESCAPES = [f"\\{byte:02X}" for byte in range(256)]


@cache
def llvm_type(dtype: DType | None, lanes: int = 1) -> str:
    """The type of a scalar or a vector. Floats narrower than f32 are held as their bits."""
    if dtype is None:
        return "void"
    element = _NAMED_TYPES.get(dtype, f"i{dtype.bits}")
    return element if lanes == 1 else f"<{lanes} x {element}>"


def wrapped(number: int, bits: int) -> int:
    """The signed number that has the same low bits."""
    half = 1 << (bits - 1)
    return (number + half) % (2 * half) - half


def llvm_number(number: float, dtype: DType) -> str:
    """An int wraps into an integer type, and gives the bits of a float narrower than f32."""
    if dtype in (F32, F64):
        rounded = ctypes.c_float(number).value if dtype == F32 else number
        return f"0x{struct.pack('>d', rounded).hex()}"
    only_zero_fits = dtype == POINTER or (dtype.is_float and isinstance(number, float))
    if number != int(number) or (only_zero_fits and number != 0):
        raise TypeError(f"{number} is not a constant of type {dtype}")
    return "null" if dtype == POINTER else str(wrapped(int(number), dtype.bits))


def llvm_bytes(content: bytes) -> str:
    """An array of bytes, with its type."""
    return f'[{len(content)} x i8] c"{"".join(_ESCAPES[byte] for byte in content)}"'


@cache
def llvm_mask(lanes: tuple[int, ...]) -> str:
    """The last operand of a shuffle, with its type."""
    return f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
