"""Whole models, with ONNX Runtime's interface: `install()`, or `import kernelgen_client.onnx as onnxruntime`."""

from kernelgen_client.models.source import ModelMetadata, NodeArg
from kernelgen_client.models.stream import Stream
from kernelgen_client.onnx.binding import IOBinding, OrtValue, copy_tensors
from kernelgen_client.onnx.capi import onnxruntime_pybind11_state  # noqa: F401  # programs reach it with no import
from kernelgen_client.onnx.compiled import compile_model, verify_model
from kernelgen_client.onnx.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from kernelgen_client.onnx.process import (
    FOLLOWED_VERSION,
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_version_string,
    has_collective_ops,
    preload_dlls,
    print_debug_info,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
from kernelgen_client.onnx.session import InferenceSession
from kernelgen_client.onnx.switching.installing import install, uninstall
from kernelgen_client.tolerance.choice import PrecisionChoice

__version__ = FOLLOWED_VERSION  # since programs compare it with ONNX Runtime's
__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "PrecisionChoice",
    "RunOptions",
    "SessionOptions",
    "Stream",
    "compile_model",
    "copy_tensors",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "has_collective_ops",
    "install",
    "preload_dlls",
    "print_debug_info",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
    "uninstall",
    "verify_model",
]
