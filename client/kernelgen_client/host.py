"""Which targets this process can run. The CPU is asked, since /proc/cpuinfo is wrong under emulators."""

import ctypes
import os
import struct
import sys
from contextlib import suppress
from functools import cache

from kernelgen_client.errors import LoadError
from kernelgen_client.loading.memory import Code, libc

AMX_SWITCH = "KERNELGEN_ENABLE_AMX"

_SSE41 = ("sse3", "ssse3", "sse4.1")
_AVX = (*_SSE41, "sse4.2", "avx")
_AVX2 = (*_AVX, "avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512dq", "avx512bw", "avx512vl")
# The features of each architecture's targets, best first.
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
BASES = {name: list(targets)[-1] for targets in FEATURES.values() for name in targets}  # of each one's architecture

_EAX, _EBX, _ECX, _EDX = range(4)
_YMM, _ZMM, _TILES = 0x6, 0xE6, 0x60000  # the bits of XCR0 that say that the system saves these registers
# CPUID's leaf and subleaf, the register and bit there, and the state that the feature needs.
_X86_BITS = {
    "sse3": (1, 0, _ECX, 0, 0),
    "ssse3": (1, 0, _ECX, 9, 0),
    "sse4.1": (1, 0, _ECX, 19, 0),
    "sse4.2": (1, 0, _ECX, 20, 0),
    "fma": (1, 0, _ECX, 12, _YMM),
    "avx": (1, 0, _ECX, 28, _YMM),
    "f16c": (1, 0, _ECX, 29, _YMM),
    "avx2": (7, 0, _EBX, 5, _YMM),
    "avxvnni": (7, 1, _EAX, 4, _YMM),
    "avx512f": (7, 0, _EBX, 16, _ZMM),
    "avx512dq": (7, 0, _EBX, 17, _ZMM),
    "avx512bw": (7, 0, _EBX, 30, _ZMM),
    "avx512vl": (7, 0, _EBX, 31, _ZMM),
    "avx512vnni": (7, 0, _ECX, 11, _ZMM),
    "avx512bf16": (7, 1, _EAX, 5, _ZMM),
    "amx-bf16": (7, 0, _EDX, 22, _TILES),
    "amx-tile": (7, 0, _EDX, 24, _TILES),
    "amx-int8": (7, 0, _EDX, 25, _TILES),
}
_OSXSAVE = 1 << 27
_TILE_LEAF = 0x1D
_HWCAP, _HWCAP2 = 16, 26
_ARM_BITS = {"neon": (_HWCAP, 1), "dotprod": (_HWCAP, 20), "i8mm": (_HWCAP2, 13), "bf16": (_HWCAP2, 14)}

_CPUID = bytes.fromhex(  # void cpuid(uint32_t leaf, uint32_t subleaf, uint32_t registers[4])
    "53"  # push rbx
    "4989d0"  # mov r8, rdx
    "89f8"  # mov eax, edi
    "89f1"  # mov ecx, esi
    "0fa2"  # cpuid
    "418900"  # mov [r8], eax
    "41895804"  # mov [r8 + 4], ebx
    "41894808"  # mov [r8 + 8], ecx
    "4189500c"  # mov [r8 + 12], edx
    "5b"  # pop rbx
    "c3"  # ret
)
_XGETBV = bytes.fromhex(  # uint32_t xcr0(void)
    "31c9"  # xor ecx, ecx
    "0f01d0"  # xgetbv
    "c3"  # ret
)


def host_targets() -> list[str]:
    """The CPU targets that this process can run, best first."""
    return [target for target in FEATURES[architecture()] if not _obstacle(target)]


def base_target() -> str:
    """The target that every other one of this architecture includes."""
    return list(FEATURES[architecture()])[-1]


def require(target: str) -> None:
    """Raise LoadError unless this process can run the target."""
    if obstacle := _obstacle(target):
        runs = ", ".join(host_targets()) or "none"
        raise LoadError(f"cannot run the target {target}: {obstacle} (targets that run here: {runs})")


def architecture() -> str:
    machine = os.uname().machine if sys.platform == "linux" else None
    if machine is None or machine not in FEATURES or sys.maxsize < 2**32:
        raise LoadError(f"kernels run on 64-bit Linux, on x86-64 and AArch64; this is {machine or sys.platform}")
    return machine


@cache
def cpu_model() -> str:
    """A name for the kind of core, such as `AuthenticAMD-25-17`, under which tuned schedules are kept."""
    if architecture() == "x86_64":
        _, ebx, ecx, edx = _cpuid(0)
        vendor = "".join(filter(str.isalnum, struct.pack("<3I", ebx, edx, ecx).decode("ascii", "ignore")))
        version = _cpuid(1)[_EAX]
        family = (version >> 8 & 0xF) + (version >> 20 & 0xFF)
        return f"{vendor}-{family}-{version >> 4 & 0xF | version >> 12 & 0xF0}"
    with suppress(OSError, ValueError), open("/sys/devices/system/cpu/cpu0/regs/identification/midr_el1") as file:
        midr = int(file.read(), 16)
        return f"aarch64-{midr >> 24 & 0xFF:02x}-{midr >> 4 & 0xFFF:03x}"
    return "aarch64"


def _obstacle(target: str) -> str | None:
    needed = FEATURES[architecture()].get(target)
    if needed is None:
        return f"it is not a CPU target of {architecture()}"
    if missing := [feature for feature in needed if feature not in _features()]:
        return f"this CPU or system lacks {', '.join(missing)}"
    if target == "amx" and os.environ.get(AMX_SWITCH, "").strip().lower() in ("0", "false", "no", "off"):
        return f"{AMX_SWITCH} turns it off"
    if target == "amx" and not _tiles_permitted():
        return "Linux does not permit this process to use the tile registers"
    return None


@cache
def _features() -> frozenset[str]:
    if architecture() == "aarch64":
        return frozenset(name for name, (word, bit) in _ARM_BITS.items() if libc().getauxval(word) >> bit & 1)
    saved = _xcr0() if _cpuid(1)[_ECX] & _OSXSAVE else 0
    if not _has_tile_palette():
        saved &= ~_TILES
    return frozenset(
        name
        for name, (leaf, subleaf, register, bit, state) in _X86_BITS.items()
        if leaf <= _cpuid(0)[_EAX] and _cpuid(leaf, subleaf)[register] >> bit & 1 and saved & state == state
    )


def _has_tile_palette() -> bool:
    """Whether palette 1 has 8 tiles of 16 rows of 64 bytes. Some virtual machines report AMX and no palette."""
    if _cpuid(0)[_EAX] < _TILE_LEAF or _cpuid(_TILE_LEAF)[_EAX] < 1:
        return False
    _, ebx, ecx, _ = _cpuid(_TILE_LEAF, 1)
    return ebx >> 16 >= 8 and ecx & 0xFFFF >= 16 and ebx & 0xFFFF >= 64


@cache
def _cpuid(leaf: int, subleaf: int = 0) -> tuple[int, ...]:
    code, registers = Code(_CPUID), (ctypes.c_uint32 * 4)()
    ctypes.CFUNCTYPE(None, ctypes.c_uint32, ctypes.c_uint32, ctypes.c_void_p)(code.address)(leaf, subleaf, registers)
    return tuple(registers)


def _xcr0() -> int:
    code = Code(_XGETBV)
    return int(ctypes.CFUNCTYPE(ctypes.c_uint32)(code.address)())


@cache
def _tiles_permitted() -> bool:
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    return not libc().syscall(arch_prctl, request_permission, tile_data)
