"""How many threads a process uses unless it says otherwise. `kernelgen/standalone/quota.py` reads the quota for C."""

import math
import os
from contextlib import suppress
from functools import cache

from kernelgen_client.errors import KernelgenError
from kernelgen_client.fetching.files import StrPath

_USUAL_MOUNTS = [f"/sys/fs/cgroup/{name}" for name in ("", "cpu", "cpu,cpuacct", "cpuacct,cpu")]


def count_from_variables() -> int | None:
    if text := os.environ.get("KERNELGEN_NUM_THREADS", "").strip():
        if not text.isdecimal() or int(text) < 1:
            raise KernelgenError(f"KERNELGEN_NUM_THREADS must be a whole number of at least 1, not {text!r}")
        return int(text)
    # OpenMP allows a list, a count for each level of nesting. A value that is no count is not ours to refuse.
    text = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(text) if text.isdecimal() and int(text) > 0 else None


def usable_cpus() -> int:
    """Those that this thread or the main one may run on at present, within the quota."""
    allowed = os.sched_getaffinity(0)
    if len(allowed) < most_cpus():
        allowed |= os.sched_getaffinity(os.getpid())
    return min(len(allowed), most_cpus())


@cache
def most_cpus() -> int:
    """The most that any affinity could give: the machine's CPUs, within the quota."""
    return math.ceil(min(os.sysconf("SC_NPROCESSORS_CONF"), cpu_quota()))


def cpu_quota(root: StrPath = "/") -> float:
    """The tightest limit, in CPUs, of this process's control groups and their ancestors, in either version."""
    limits, mounts = [math.inf], _mounts(root)
    for line in _text(root, "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for top, point in mounts:
            names = f"{path}/".removeprefix(f"{top}/").split("/")
            for depth in range(len(names) + 1):
                text = " ".join(_text(root, point.lstrip("/"), *names[:depth], file) for file in files)
                with suppress(ValueError):  # no such group here, or no limit
                    quota, period = map(int, text.split())
                    if quota > 0 and period > 0:
                        limits.append(quota / period)
    return min(limits)


def _mounts(root: StrPath) -> set[tuple[str, str]]:
    """Of control groups: the group at the top of each, which in a container is its own, and the mount point."""
    lines = (line.split() for line in _text(root, "proc/self/mountinfo").splitlines() if " - cgroup" in line)
    return {(fields[3], fields[4]) for fields in lines} | {("/", point) for point in _USUAL_MOUNTS}


def _text(folder: StrPath, *names: str) -> str:
    """Empty if it cannot be read. Without pathlib, which takes longer to import than a compiled model to open."""
    with suppress(OSError), open(os.path.join(folder, *names), "rb") as file:
        return os.fsdecode(file.read())
    return ""
