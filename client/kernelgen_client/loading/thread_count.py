"""How many threads a process uses unless it says otherwise."""

import math
import os
from contextlib import suppress
from pathlib import Path

from kernelgen_client.errors import KernelgenError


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


def cpu_quota(root: Path = Path("/")) -> float:
    """The tightest limit, in CPUs, of this process's control groups and their ancestors, in either version."""
    limits = [math.inf]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            mount, group = root / "sys/fs/cgroup" / controllers, Path(path.lstrip("/"))
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):  # no such group here, or no limit
                    quota, period = map(int, " ".join((mount / folder / name).read_text() for name in files).split())
                    limits += [quota / period] if quota > 0 else []
    return min(limits)
