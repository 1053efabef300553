"""The targets: each a fixed set of instructions, with the few numbers that schedules need."""

from dataclasses import dataclass, replace
from functools import cached_property

from kernelgen_client.contract.cpus import FEATURES

KIB = 1024
EMULABLE = {
    "avxvnni", "avx512f", "avx512dq", "avx512bw", "avx512vl", "avx512vnni", "avx512bf16",
    "amx-tile", "amx-int8", "amx-bf16", "dotprod", "i8mm", "bf16",
}  # fmt: skip


@dataclass(frozen=True)
class Target:
    name: str
    arch: str
    features: tuple[str, ...]  # in LLVM's spelling
    lanes: int  # 32-bit values in a vector register
    registers: int
    l1: int  # data caches of one core, in bytes: the smallest among the target's common CPUs
    l2: int
    # For tests: the same schedules and loops, in AVX2 or plain NEON. Dot-product and tile instructions become their
    # portable definitions, and LLVM splits each 512-bit vector in two.
    emulated: bool = False
    # Of a target such as `neon@avx2`, whose code only prepares weights: it runs on avx2, and packs in neon's formats.
    packs_on: "Target | None" = None

    @property
    def machine(self) -> "Target":
        """What the code runs on. It picks the instructions, while the target itself picks schedules and formats."""
        return replace(self.packs_on, lanes=self.lanes, emulated=True) if self.packs_on else self

    def packing_on(self, host: "Target") -> "Target":
        return replace(self, name=f"{self.name}@{host.name}", packs_on=host)

    def has(self, feature: str) -> bool:
        return feature in self.features

    def exceeds_l2(self, size: int) -> bool:
        """True if an array of so many bytes has probably left L2 by the time a kernel reads it."""
        return size > self.l2 // 2

    @cached_property
    def instructions(self) -> tuple[str, ...]:
        """The features that the code really uses."""
        return tuple(feature for feature in self.features if not (self.emulated and feature in EMULABLE))

    @property
    def is_gpu(self) -> bool:
        return self.arch == "nvptx64"

    @property
    def triple(self) -> str:
        return "nvptx64-nvidia-cuda" if self.is_gpu else f"{self.arch}-unknown-linux-gnu"

    @property
    def calling_convention(self) -> str:
        return {"x86_64": "sysv", "aarch64": "aapcs64", "nvptx64": "ptx"}[self.arch]


def _cpu(name: str, arch: str, *, lanes: int, registers: int, l1_kib: int, l2_kib: int) -> Target:
    return Target(name, arch, FEATURES[arch][name], lanes, registers, l1_kib * KIB, l2_kib * KIB)


_ALL = (
    _cpu("sse41", "x86_64", lanes=4, registers=16, l1_kib=32, l2_kib=256),
    _cpu("avx", "x86_64", lanes=8, registers=16, l1_kib=32, l2_kib=256),
    _cpu("avx2", "x86_64", lanes=8, registers=16, l1_kib=32, l2_kib=512),
    _cpu("avx2_vnni", "x86_64", lanes=8, registers=16, l1_kib=32, l2_kib=1024),
    _cpu("avx512", "x86_64", lanes=16, registers=32, l1_kib=32, l2_kib=1024),
    _cpu("avx512_vnni", "x86_64", lanes=16, registers=32, l1_kib=32, l2_kib=1024),
    _cpu("avx512_bf16", "x86_64", lanes=16, registers=32, l1_kib=32, l2_kib=1024),
    _cpu("amx", "x86_64", lanes=16, registers=32, l1_kib=48, l2_kib=2048),
    _cpu("neon", "aarch64", lanes=4, registers=32, l1_kib=32, l2_kib=512),
    _cpu("neon_dot", "aarch64", lanes=4, registers=32, l1_kib=64, l2_kib=512),
    _cpu("neon_i8mm", "aarch64", lanes=4, registers=32, l1_kib=64, l2_kib=1024),
    # A GPU's core is a multiprocessor, and its `l1` the shared memory of one.
    Target("sm_80", "nvptx64", ("sm_80", "ptx70"), lanes=1, registers=255, l1=100 * KIB, l2=0),
    Target("sm_90", "nvptx64", ("sm_90", "ptx78"), lanes=1, registers=255, l1=228 * KIB, l2=0),
    Target("sm_90a", "nvptx64", ("sm_90a", "ptx84"), lanes=1, registers=255, l1=228 * KIB, l2=0),  # Hopper alone
)
TARGETS = {target.name: target for target in _ALL}
