"""Where a test runs a kernel. A machine is named by a target and, optionally, a way of running it:

avx2              in this process, through the client
amx:emulated      the same loops and vector widths, with the instructions of avx2 or neon alone
avx2:driver       through the C ABI in a process of its own: scratch is fenced too, and a crash fails only one test
neon, sse41:qemu  through the C ABI under QEMU, as the oldest CPU that has the target. Implied for another architecture
"""

import platform
from dataclasses import dataclass, replace

import pytest

from kernelgen.hardware.targets import TARGETS, Target
from kernelgen_client.host import host_targets
from support import needs

QEMU_CPUS = {
    "sse41": "Penryn", "avx": "SandyBridge", "avx2": "Haswell",
    "neon": "cortex-a53", "neon_dot": "neoverse-n1", "neon_i8mm": "max",
}  # fmt: skip
EMULATED_ON = {
    "avx2_vnni": "avx2", "avx512": "avx2", "avx512_vnni": "avx2", "avx512_bf16": "avx2", "amx": "avx2",
    "neon_dot": "neon", "neon_i8mm": "neon",
}  # fmt: skip
CPU_TARGETS = [name for name, target in TARGETS.items() if target.arch in ("x86_64", "aarch64")]

HOST = list(host_targets())
BEST = HOST[0]
FOREIGN = [name for name in QEMU_CPUS if TARGETS[name].arch != platform.machine()]
OLDER = [f"{name}:qemu" for name in QEMU_CPUS if name not in FOREIGN]
EMULATED = [f"{name}:emulated" for name, base in EMULATED_ON.items() if base in HOST + FOREIGN]
# Every CPU target that can run here at all, once, on its own instructions where possible.
EVERY = HOST + FOREIGN + [name for name in EMULATED if name.partition(":")[0] not in HOST + FOREIGN]
# Those whose plain arithmetic differs: with and without FMA, each vector width, each architecture.
DISTINCT = list(dict.fromkeys([BEST, *(name for name in ("avx2", "sse41", "neon") if name in EVERY)]))
# One for each way of moving data: dot-product instructions change no load, store or shuffle.
WIDTHS = [name for name in EVERY if name.partition(":")[0] in ("sse41", "avx", "avx2", "avx512", "neon")]
# Those that convert narrow floats in different ways.
CONVERTING = list(dict.fromkeys([*DISTINCT, *(name for name in ("avx", "avx512", "neon_i8mm") if name in EVERY)]))
# The targets that have instructions made for a type, and so loops and packed formats of their own for it.
MADE_FOR = {
    "bf16": ("avx512_bf16", "amx", "neon_i8mm"),
    "int8": ("avx2_vnni", "avx512_vnni", "amx", "neon_dot", "neon_i8mm"),
}


def is_made_for(types, on):
    return on.partition(":")[0] in MADE_FOR.get(types, ())


@dataclass(frozen=True)
class Machine:
    target: Target
    base: str  # the target whose instructions the code really uses
    launcher: tuple[str, ...] | None  # what precedes the driver's path in a command; None to run in this process

    @property
    def slack(self):
        """QEMU 7.2 touches the masked-off lanes of vmaskmov, so there arrays stay one vector from the fence."""
        return 32 if self.launcher and self.target.has("avx") else 0


def machine(name):
    target, _, way = name.partition(":")
    assert way in ("", "emulated", "driver", "qemu"), name
    found = replace(TARGETS[target], emulated=way == "emulated")
    base = EMULATED_ON[target] if found.emulated else target
    if way == "qemu" or base in FOREIGN:
        return Machine(found, base, (needs.program(f"qemu-{found.arch}"), "-cpu", QEMU_CPUS[base]))
    if base not in HOST:
        pytest.skip(f"neither this CPU nor QEMU runs {base}")
    return Machine(found, base, () if way == "driver" else None)
