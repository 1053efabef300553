"""Whole models, with ONNX Runtime's interface: `import kernelgen_client.onnx as onnxruntime`."""

from kernelgen_client.models.source import ModelMetadata, NodeArg
from kernelgen_client.models.stream import Stream
from kernelgen_client.onnx.binding import IOBinding, OrtValue
from kernelgen_client.onnx.compiled import compile_model, verify_model
from kernelgen_client.onnx.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)
from kernelgen_client.onnx.session import InferenceSession
from kernelgen_client.tolerance.choice import PrecisionChoice

__version__ = "1.32.0"  # of the ONNX Runtime whose interface this follows, since programs compare it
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
    "disable_telemetry_events",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
    "verify_model",
]
