"""Fetch, verify, load and call kernelgen's kernels."""

from .client import Client
from .errors import ArgumentError, ConfigError, KernelgenError, LoadError, ServiceError, TrustError
from .host import host_targets
from .kernel import Kernel
from .runtime import get_num_threads, set_num_threads

__all__ = [
    "ArgumentError",
    "Client",
    "ConfigError",
    "Kernel",
    "KernelgenError",
    "LoadError",
    "ServiceError",
    "TrustError",
    "get_num_threads",
    "host_targets",
    "set_num_threads",
]
