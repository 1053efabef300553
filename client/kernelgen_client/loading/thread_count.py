"""How many threads a process uses unless it says otherwise."""

import math
import os
from functools import cache

from kernelgen_client import system
from kernelgen_client.errors import KernelgenError


def count_from_variables() -> int | None:
    if text := os.environ.get("KERNELGEN_NUM_THREADS", "").strip():
        if not text.isdecimal() or int(text) < 1:
            raise KernelgenError(f"KERNELGEN_NUM_THREADS must be a whole number of at least 1, not {text!r}")
        return int(text)
    # OpenMP allows a list, a count for each level of nesting. A value that is no count is not ours to refuse.
    text = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(text) if text.isdecimal() and int(text) > 0 else None


def usable_cpus() -> int:
    """The number of CPUs that this thread or the main one may run on at present, within the quota."""
    allowed = system.own_cpus()
    if len(allowed) < most_cpus():
        allowed |= system.main_threads_cpus()
    return min(len(allowed), most_cpus())


@cache
def most_cpus() -> int:
    """The most that any affinity could give: the machine's CPUs, within the quota."""
    return math.ceil(min(system.machines_cpus(), system.cpu_quota()))
