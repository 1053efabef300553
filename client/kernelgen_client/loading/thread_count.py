"""How many threads a process uses unless it says otherwise."""

import math
import os
from contextlib import suppress

from kernelgen_client.errors import KernelgenError
from kernelgen_client.fetching.files import StrPath


def default_count() -> int:
    if text := os.environ.get("KERNELGEN_NUM_THREADS", "").strip():
        if not text.isdecimal() or int(text) < 1:
            raise KernelgenError(f"KERNELGEN_NUM_THREADS must be a whole number of at least 1, not {text!r}")
        return int(text)
    # OpenMP allows a list, a count for each level of nesting. A value that is no count is not ours to refuse.
    text = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if text.isdecimal() and int(text) > 0:
        return int(text)
    return max(1, math.ceil(min(len(os.sched_getaffinity(0)), cpu_quota())))


def cpu_quota(root: StrPath = "/") -> float:
    """The tightest limit, in CPUs, of this process's control groups and their ancestors, in either version."""
    limits = [math.inf]
    with suppress(OSError):
        for line in _text(root, "proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            mount, group = os.path.join(root, "sys/fs/cgroup", controllers), path.split("/")
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            for depth in range(len(group)):
                with suppress(OSError, ValueError):  # no such group here, or no limit
                    quota, period = map(
                        int, " ".join(_text(mount, *group[: depth + 1], name) for name in files).split()
                    )
                    limits += [quota / period] if quota > 0 else []
    return min(limits)


def _text(folder: StrPath, *names: str) -> str:
    """Without pathlib, which takes longer to import than a compiled model to open."""
    with open(os.path.join(folder, *names)) as file:
        return file.read()
