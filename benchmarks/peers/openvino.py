"""OpenVINO's CPU plugin, which decompresses weights and quantises activations inside its matmul."""

import sys
from functools import partial
from typing import Any

import numpy as np

from benchmarks.peers import operands
from benchmarks.problem import Contender, Problem
from kernelgen.config import Matmul

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # importing openvino would send statistics

import openvino  # noqa: E402
import openvino.opset13 as ops  # noqa: E402

VERSION = openvino.__version__.partition("-")[0]


def prepare(problem: Problem, threads: int) -> Contender | None:
    config = problem.config
    src = problem.arguments["src"]
    if not isinstance(config, Matmul) or not operands.is_compressed(config):
        return None
    parameter = ops.parameter(src.shape, np.float32)
    model = openvino.Model([ops.matmul(parameter, _decompressed(problem, config), False, True)], [parameter])
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,  # it would pin the thread that every contender runs on
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": config.src.quantize or 0,
    }
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    request.set_input_tensor(openvino.Tensor(src, shared_memory=True))
    return Contender(partial(request.infer, share_outputs=True), lambda: request.get_output_tensor().data)


def _decompressed(problem: Problem, config: Matmul) -> Any:
    """Spell the (n, k) weights as the pattern of nodes that the plugin fuses."""
    scales = problem.arguments["weights_scale"].T

    def per_group(values: Any) -> Any:
        return ops.convert(ops.constant(np.ascontiguousarray(values[..., None])), "f32")

    shape = openvino.Shape([*scales.shape, config.weights.group])
    codes = openvino.Tensor(getattr(openvino.Type, config.weights.dtype), shape)
    codes.data.reshape(-1).view(np.uint8)[:] = problem.arguments["weights"].ravel()
    weights = ops.convert(openvino.op.Constant(codes), "f32")
    if config.weights.zero_point:
        weights = ops.subtract(weights, per_group(problem.arguments["weights_zero_point"].T.astype(np.uint8)))
    return ops.reshape(ops.multiply(weights, per_group(scales)), [config.n, config.k], False)
