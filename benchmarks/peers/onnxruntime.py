"""ONNX Runtime, on a graph of one node with its input and output bound."""

from functools import partial
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from benchmarks.peers import operands
from benchmarks.problem import Contender, Problem
from kernelgen.config import Matmul, Rnn
from kernelgen.reference.formats import Array

VERSION = onnxruntime.__version__
onnxruntime.disable_telemetry_events()

_CELLS = {"vanilla": ("RNN", [0]), "lstm": ("LSTM", [0, 3, 1, 2]), "gru": ("GRU", [1, 0, 2])}  # with the gates' order


def prepare(problem: Problem, threads: int) -> Contender | None:
    config = problem.config
    if isinstance(config, Rnn):
        return _rnn(problem, config, threads)
    if not isinstance(config, Matmul):
        return None
    if operands.is_compressed(config) and config.weights.dtype in ("u4", "u8"):
        return _compressed(problem, config, threads)
    if operands.is_plain_f32(config) and config.weights.const:
        bias = [problem.arguments["bias"]] if config.bias else []
        return _node(problem, threads, "Gemm", [operands.weights(problem, config), *bias])
    return None


def _compressed(problem: Problem, config: Matmul, threads: int) -> Contender:
    scales = problem.arguments["weights_scale"].T.astype(np.float32)
    zero_points: Array = problem.arguments["weights_zero_point"].T.astype(np.uint8)
    bits = 4 if config.weights.dtype == "u4" else 8
    if bits == 4:
        zero_points = zero_points[:, 0::2] | zero_points[:, 1::2] << 4
    constants = [problem.arguments["weights"].reshape(*scales.shape, -1), scales, zero_points]
    sizes = {"K": config.k, "N": config.n, "bits": bits, "block_size": config.weights.group}
    level = 4 if config.src.quantize else 1  # products in int8, or in f32
    return _node(problem, threads, "MatMulNBits", constants, domain="com.microsoft", accuracy_level=level, **sizes)


def _rnn(problem: Problem, config: Rnn, threads: int) -> Contender:
    arguments = problem.arguments
    kind, order = _CELLS[config.cell]
    steps, batch, _ = arguments["src"].shape
    weights_ih, weights_hh, bias_ih, bias_hh = (
        operands.gates(arguments[name], order)[None] for name in ("weights_ih", "weights_hh", "bias_ih", "bias_hh")
    )
    constants = [weights_ih, weights_hh, np.concatenate([bias_ih, bias_hh], 1), np.full(batch, steps, np.int32)]
    constants += [arguments[name][None] for name in ("h0", "c0") if name in arguments]
    attributes = {"hidden_size": config.hidden} | ({"linear_before_reset": 1} if config.cell == "gru" else {})
    return _node(problem, threads, kind, constants, (steps, 1, batch, config.hidden), **attributes)


def _node(
    problem: Problem, threads: int, kind: str, constants: list[Array], shape: tuple[int, ...] = (), /, **attributes: Any
) -> Contender:
    """`shape` is the node's output's, where it differs from dst's."""
    src = problem.arguments["src"]
    dst = problem.output()
    shape = shape or dst.shape
    tensors = [numpy_helper.from_array(np.ascontiguousarray(x), f"constant{i}") for i, x in enumerate(constants)]
    graph = helper.make_graph(
        [helper.make_node(kind, ["src", *(tensor.name for tensor in tensors)], ["dst"], **attributes)],
        "peer",
        [helper.make_tensor_value_info("src", TensorProto.FLOAT, src.shape)],
        [helper.make_tensor_value_info("dst", TensorProto.FLOAT, shape)],
        tensors,
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    binding = session.io_binding()
    binding.bind_cpu_input("src", src)
    binding.bind_output("dst", "cpu", 0, np.float32, shape, dst.ctypes.data)
    return Contender(partial(session.run_with_iobinding, binding), lambda: dst)
