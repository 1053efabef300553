"""ONNX Runtime's module-level functions, which describe it or set something for the whole process."""

from typing import Any

from kernelgen_client import version
from kernelgen_client.onnx.options import PROVIDER

FOLLOWED_VERSION = "1.32.0"  # of the ONNX Runtime whose interface this follows

seed: int | None = None
shared_threads = 0


def set_seed(value: int) -> None:
    """In sessions that are opened from now on, random operators with no seed of their own follow this one."""
    global seed
    seed = int(value)


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """Sets the threads of later sessions whose options have `use_per_session_threads` False."""
    global shared_threads
    shared_threads = intra_op_num_threads


def get_available_providers() -> list[str]:
    return [PROVIDER]


def get_all_providers() -> list[str]:
    return [PROVIDER]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return FOLLOWED_VERSION


def get_build_info() -> str:
    return f"kernelgen {version.__version__}, with the interface of ONNX Runtime {FOLLOWED_VERSION}"


def print_debug_info() -> None:
    print(get_build_info())


def has_collective_ops() -> bool:
    return False


def preload_dlls(*arguments: Any, **options: Any) -> None:
    """A session needs no libraries."""


def set_default_logger_severity(severity: int) -> None:
    """kernelgen logs through Python's `logging`, under the name `kernelgen`."""


set_default_logger_verbosity = set_default_logger_severity


def disable_telemetry_events() -> None:
    """A session reports nothing."""


enable_telemetry_events = disable_telemetry_events
