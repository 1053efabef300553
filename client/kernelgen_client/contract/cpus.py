"""The features of each CPU target, and how to ask a CPU for them."""

from typing import Any

_SSE41 = ("sse3", "ssse3", "sse4.1")
_AVX = (*_SSE41, "sse4.2", "avx")
_AVX2 = (*_AVX, "avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512dq", "avx512bw", "avx512vl")
# By architecture and target, best first. The names are LLVM's.
FEATURES = {
    "x86_64": {
        "amx": (*_AVX512, "avx512vnni", "avx512bf16", "amx-tile", "amx-int8", "amx-bf16"),
        "avx512_bf16": (*_AVX512, "avx512vnni", "avx512bf16"),
        "avx512_vnni": (*_AVX512, "avx512vnni"),
        "avx512": _AVX512,
        "avx2_vnni": (*_AVX2, "avxvnni"),
        "avx2": _AVX2,
        "avx": _AVX,
        "sse41": _SSE41,
    },
    "aarch64": {
        "neon_i8mm": ("neon", "dotprod", "i8mm", "bf16"),
        "neon_dot": ("neon", "dotprod"),
        "neon": ("neon",),
    },
}

# Whole functions in the C calling convention. Each returns a register of the CPU as a 64-bit number.
READERS = {
    "cpuid": bytes.fromhex(  # of a leaf, a subleaf, and EAX, EBX, ECX or EDX
        "53"  # push rbx
        "4989d0"  # mov r8, rdx
        "89f8"  # mov eax, edi
        "89f1"  # mov ecx, esi
        "0fa2"  # cpuid
        "52515350"  # push rdx, rcx, rbx, rax
        "428b04c4"  # mov eax, [rsp + 8 * r8]
        "4883c420"  # add rsp, 32
        "5b"  # pop rbx
        "c3"  # ret
    ),
    "xcr0": bytes.fromhex(
        "31c9"  # xor ecx, ecx
        "0f01d0"  # xgetbv
        "c3"  # ret
    ),
    "isar0": bytes.fromhex("000638d5c0035fd6"),  # mrs x0, ID_AA64ISAR0_EL1; ret
    "isar1": bytes.fromhex("200638d5c0035fd6"),  # mrs x0, ID_AA64ISAR1_EL1; ret
}
EAX, EBX, ECX, EDX = range(4)

CpuRegister = tuple[str, tuple[int, ...]]  # a reader, and its arguments
Requirement = tuple[CpuRegister, int, int]  # a register, a mask, and the least number that those bits must make
_XCR0: CpuRegister = "xcr0", ()
_ISAR0: CpuRegister = "isar0", ()
_ISAR1: CpuRegister = "isar1", ()


def is_met(requirement: Requirement, content: Any) -> Any:
    """Whether a register with that content meets the requirement."""
    _, mask, least = requirement
    return content & mask >= least


def cpuid(leaf: int, subleaf: int, word: int) -> CpuRegister:
    return "cpuid", (leaf, subleaf, word)


def _field(register: CpuRegister, shift: int, bits: int, least: int = 1) -> Requirement:
    return register, (2**bits - 1) << shift, least << shift


def _has_leaf(leaf: int) -> Requirement:
    return _field(cpuid(0, 0, EAX), 0, 32, leaf)


def _flag(leaf: int, subleaf: int, word: int, bit: int) -> list[Requirement]:
    return [_has_leaf(leaf), _field(cpuid(leaf, subleaf, word), bit, 1)]


def _saved(state: int) -> list[Requirement]:
    """The system must save these registers, as XCR0 says. Reading that faults unless OSXSAVE is set."""
    return [*_flag(1, 0, ECX, 27), (_XCR0, state, state)]


_YMM = _saved(0x6)
_ZMM = _saved(0xE6)
# Some virtual machines report AMX and no palette. The kernels need palette 1, with 8 tiles of 16 rows of 64 bytes.
_TILES = [
    *_saved(0x60000),
    _has_leaf(0x1D),
    _field(cpuid(0x1D, 0, EAX), 0, 32),
    _field(cpuid(0x1D, 1, EBX), 16, 16, least=8),
    _field(cpuid(0x1D, 1, ECX), 0, 16, least=16),
    _field(cpuid(0x1D, 1, EBX), 0, 16, least=64),
]
# A register may be read only once the requirements before it are met.
REQUIREMENTS: dict[str, list[Requirement]] = {
    "sse3": _flag(1, 0, ECX, 0),
    "ssse3": _flag(1, 0, ECX, 9),
    "sse4.1": _flag(1, 0, ECX, 19),
    "sse4.2": _flag(1, 0, ECX, 20),
    "fma": _flag(1, 0, ECX, 12) + _YMM,
    "avx": _flag(1, 0, ECX, 28) + _YMM,
    "f16c": _flag(1, 0, ECX, 29) + _YMM,
    "avx2": _flag(7, 0, EBX, 5) + _YMM,
    "avxvnni": _flag(7, 1, EAX, 4) + _YMM,
    "avx512f": _flag(7, 0, EBX, 16) + _ZMM,
    "avx512dq": _flag(7, 0, EBX, 17) + _ZMM,
    "avx512bw": _flag(7, 0, EBX, 30) + _ZMM,
    "avx512vl": _flag(7, 0, EBX, 31) + _ZMM,
    "avx512vnni": _flag(7, 0, ECX, 11) + _ZMM,
    "avx512bf16": _flag(7, 1, EAX, 5) + _ZMM,
    "amx-bf16": _flag(7, 0, EDX, 22) + _TILES,
    "amx-tile": _flag(7, 0, EDX, 24) + _TILES,
    "amx-int8": _flag(7, 0, EDX, 25) + _TILES,
    "neon": [],
    "dotprod": [_field(_ISAR0, 44, 4)],
    "bf16": [_field(_ISAR1, 44, 4)],
    "i8mm": [_field(_ISAR1, 52, 4)],
}
