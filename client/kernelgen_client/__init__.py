"""Fetch, verify, load and call kernelgen's kernels."""

from kernelgen_client.client import Client
from kernelgen_client.errors import (
    ArgumentError,
    ConfigError,
    KernelgenError,
    LoadError,
    ServiceError,
    TerminatedError,
    TrustError,
)
from kernelgen_client.host import host_targets
from kernelgen_client.kernel import Kernel
from kernelgen_client.loading.runtime import get_num_threads, set_num_threads
from kernelgen_client.version import __version__ as __version__

__all__ = [
    "ArgumentError",
    "Client",
    "ConfigError",
    "Kernel",
    "KernelgenError",
    "LoadError",
    "ServiceError",
    "TerminatedError",
    "TrustError",
    "get_num_threads",
    "host_targets",
    "set_num_threads",
]
