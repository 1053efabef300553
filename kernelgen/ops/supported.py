"""The entry that tells a C program whether this CPU can run the kernel. It uses baseline instructions only."""

from kernelgen.hardware.dtypes import S32, S64
from kernelgen.hardware.targets import Target
from kernelgen.lang import Function, Module, Value, tiles
from kernelgen.lang.system import call_machine_code

_EAX, _EBX, _ECX, _EDX = range(4)
# CPUID's leaf and subleaf, and the register and bit there.
_X86_BITS = {
    "sse3": (1, 0, _ECX, 0), "ssse3": (1, 0, _ECX, 9), "fma": (1, 0, _ECX, 12), "sse4.1": (1, 0, _ECX, 19),
    "sse4.2": (1, 0, _ECX, 20), "avx": (1, 0, _ECX, 28), "f16c": (1, 0, _ECX, 29),
    "avx2": (7, 0, _EBX, 5), "avx512f": (7, 0, _EBX, 16), "avx512dq": (7, 0, _EBX, 17), "avx512bw": (7, 0, _EBX, 30),
    "avx512vl": (7, 0, _EBX, 31), "avx512vnni": (7, 0, _ECX, 11), "amx-bf16": (7, 0, _EDX, 22),
    "amx-tile": (7, 0, _EDX, 24), "amx-int8": (7, 0, _EDX, 25), "avxvnni": (7, 1, _EAX, 4),
    "avx512bf16": (7, 1, _EAX, 5),
}  # fmt: skip
_OSXSAVE = 1 << 27
# The bits of XCR0 that say that the system saves a feature's registers.
_X86_STATE = {"avx": 0x6, "avx512f": 0xE6, "amx-tile": 0x60000}
_CPUID = bytes.fromhex(  # uint32_t cpuid(leaf, subleaf, register)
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
)
_XCR0 = bytes.fromhex(
    "31c9"  # xor ecx, ecx
    "0f01d0"  # xgetbv
    "c3"  # ret
)
_ARCH_PRCTL = bytes.fromhex(
    "b89e000000"  # mov eax, 158
    "0f05"  # syscall
    "c3"  # ret
)
_REQUEST_PERMISSION, _TILE_DATA = 0x1023, 18
_TILE_LEAF = 0x1D

# The n of the register ID_AA64ISAR<n>_EL1, which Linux lets a program read, and the first of the four bits there.
_ARM_FIELDS = {"dotprod": (0, 44), "bf16": (1, 44), "i8mm": (1, 52)}
_MRS_X0_ISAR0, _RET = 0xD5380600, 0xD65F03C0


def define(module: Module, prefix: str) -> None:
    define_test(module, f"{prefix}_supported", module.target, export=True)


def define_test(module: Module, name: str, target: Target, *, export: bool = False) -> Function:
    f = module.function(name, [], S32, export=export, baseline=True)
    {"x86_64": _test_x86, "aarch64": _test_arm}[target.arch](f, target.instructions)
    f.ret(1)
    return f


def _require(condition: Value) -> None:
    for _ in condition.f.when(~condition):
        condition.f.ret(0)


def _test_x86(f: Function, features: tuple[str, ...]) -> None:
    def cpuid(leaf: int, subleaf: int, register: int) -> Value:
        return call_machine_code(f, "cpuid", _CPUID, S32, leaf, subleaf, register)

    masks: dict[tuple[int, int, int], int] = {}
    state = 0
    for feature in features:
        leaf, subleaf, register, bit = _X86_BITS[feature]
        masks[leaf, subleaf, register] = masks.get((leaf, subleaf, register), 0) | 1 << bit
        state |= _X86_STATE.get(feature, 0)
    masks[1, 0, _ECX] |= _OSXSAVE if state else 0
    _require(cpuid(0, 0, _EAX) >= max(leaf for leaf, _, _ in masks))
    for place, mask in masks.items():
        _require((cpuid(*place) & mask).eq(mask))
    if state:
        _require((call_machine_code(f, "xcr0", _XCR0, S32) & state).eq(state))
    if "amx-tile" in features:  # some virtual machines report AMX, and no palette that has the kernels' tiles
        _require(cpuid(0, 0, _EAX) >= _TILE_LEAF)
        _require(cpuid(_TILE_LEAF, 0, _EAX) >= 1)
        ebx, ecx = cpuid(_TILE_LEAF, 1, _EBX), cpuid(_TILE_LEAF, 1, _ECX)
        count, rows, row_bytes = ebx >> 16 & 0xFFFF, ecx & 0xFFFF, ebx & 0xFFFF
        _require((count >= tiles.REGISTERS) & (rows >= tiles.ROWS) & (row_bytes >= 4 * tiles.WORDS))
        _require(call_machine_code(f, "arch_prctl", _ARCH_PRCTL, S64, _REQUEST_PERMISSION, _TILE_DATA).eq(0))


def _test_arm(f: Function, features: tuple[str, ...]) -> None:
    for feature in features:
        if feature != "neon":
            register, shift = _ARM_FIELDS[feature]
            code = b"".join(word.to_bytes(4, "little") for word in (_MRS_X0_ISAR0 | register << 5, _RET))
            _require((call_machine_code(f, f"isar{register}", code, S64) >> shift & 0xF).ne(0))
