"""Other runtimes of ONNX models, on the CPU and in f32. Neither is a dependency, and neither may send statistics."""

import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kernelgen_client.calling.arguments import Array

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


def open_vino(model: Path | bytes, threads: int) -> Run:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # importing openvino would send statistics
    import openvino

    # Pinning would hold on to the thread that every contender runs on.
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    core = openvino.Core()
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda feeds: request.infer(feeds, share_inputs=True, share_outputs=True).to_tuple()


PEERS: Mapping[str, Callable[[Path | bytes, int], Run]] = {"ONNX Runtime": onnx_runtime, "OpenVINO": open_vino}


def difference(results: Sequence[Any], expected: Sequence[Any]) -> float:
    """Return the largest relative RMS error of any output. It is infinite unless NaNs and infinities match."""
    return max(map(_difference, results, expected)) if len(results) == len(expected) else math.inf


def _difference(result: Any, expected: Any) -> float:
    result, expected = np.asarray(result, np.float64), np.asarray(expected, np.float64)
    finite = np.isfinite(expected)
    if result.shape != expected.shape or not np.array_equal(result[~finite], expected[~finite], equal_nan=True):
        return math.inf
    error = float(np.linalg.norm(result[finite] - expected[finite]) / (np.linalg.norm(expected[finite]) or 1))
    return math.inf if math.isnan(error) else error
