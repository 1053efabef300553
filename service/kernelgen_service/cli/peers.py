"""Other runtimes of ONNX models, on the CPU. Neither is a dependency, and neither may send statistics."""

import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from kernelgen_client.calling.arguments import Array
from kernelgen_client.tolerance.measures import magnitude, relative_error

from .npy import as_array

Run = Callable[[Mapping[str, Array]], Sequence[Array]]


def onnx_runtime(model: Path | bytes, threads: int, *, optimise: bool = True) -> Run:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)
    return lambda feeds: session.run(None, feeds)


def open_vino(model: Path | bytes, threads: int, *, in_f32: bool = True) -> Run:
    """Unless it is held to f32, it computes in bf16 or f16 where the CPU has instructions for those."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # importing openvino would send statistics
    import openvino

    # Pinning would hold on to the thread that every contender runs on.
    settings: dict[str, Any] = {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    if in_f32:
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    core = openvino.Core()
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda feeds: request.infer(feeds, share_inputs=True, share_outputs=True).to_tuple()


Peers = Mapping[str, Callable[[Path | bytes, int], Run]]
PEERS: Peers = {"ONNX Runtime": onnx_runtime, "OpenVINO": open_vino}  # in f32
AS_INSTALLED: Peers = {"OpenVINO as installed": partial(open_vino, in_f32=False)}


def difference(results: Sequence[Any], expected: Sequence[Any]) -> float:
    """Return the largest relative RMS error of any output. It is infinite unless NaNs and infinities match."""
    return max(map(_difference, results, expected)) if len(results) == len(expected) else math.inf


def _difference(result: Any, expected: Any) -> float:
    """Where all of an output is 0, the error is absolute. That of texts is the share of them that differ."""
    result, expected = as_array(result), as_array(expected)
    if "U" in (result.dtype.kind, expected.dtype.kind):
        return float((result != expected).mean()) if result.shape == expected.shape else math.inf
    return relative_error(result, expected, 0 if magnitude(expected) else 1)
