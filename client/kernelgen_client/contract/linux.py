"""Facts about Linux that the client's `system` and the compiler's `runtime.system` both use."""

SIGBUS, SIGSEGV = 7, 11
SA_SIGINFO = 4
SIG_IGN = 1  # the default action is 0, and any larger number is a handler's address
MAP_FIXED = 0x10
MAP_NORESERVE = 0x4000
MADV_NOHUGEPAGE = 15
OVERCOMMIT, STRICT_OVERCOMMIT = "/proc/sys/vm/overcommit_memory", "2"

SYSTEM_CALLS = {
    "x86_64": {
        "arch_prctl": 158, "futex": 202, "getpid": 39, "getrandom": 318, "memfd_create": 319,
        "sched_getaffinity": 204, "sched_setaffinity": 203,
    },
    "aarch64": {
        "futex": 98, "getpid": 172, "getrandom": 278, "memfd_create": 279,
        "sched_getaffinity": 123, "sched_setaffinity": 122,
    },
}  # fmt: skip
REQUEST_TILES = (0x1023, 18)  # the arguments with which `arch_prctl` asks for AMX's registers

# The byte of a `fenv_t` at which its 32-bit control register lies, and the bits there that flush subnormals to zero.
FLUSH_TO_ZERO = {"x86_64": (28, 1 << 15 | 1 << 6), "aarch64": (0, 1 << 24)}

# A process's CPU quota is the tightest limit of its control groups and their ancestors, in any mount of them.
OWN_GROUPS = "/proc/self/cgroup"
OWN_MOUNTS = "/proc/self/mountinfo"
GROUP_MOUNT_MARK = " - cgroup"
USUAL_GROUP_MOUNTS = [f"/sys/fs/cgroup/{name}" for name in ("", "cpu", "cpu,cpuacct", "cpuacct,cpu")]
# By the version of control groups: the files that together hold a quota and then its period.
QUOTA_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}

FILE_CLOCK_TICK_NS = 20_000_000  # twice the longest tick of the clock from which Linux takes a file's times
