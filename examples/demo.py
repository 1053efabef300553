"""What `make demo` runs: fetch a small real model, compile it, check it, and time it beside ONNX Runtime."""

import contextlib
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper

from kernelgen_service import cli

MODEL = "Xenova/all-MiniLM-L6-v2"


def made_up(layers: int = 6, width: int = 384) -> onnx.ModelProto:
    """A transformer's feed-forward blocks, with random weights."""
    random = np.random.default_rng(0)
    nodes = []
    weights = []

    def weight(*shape: int) -> str:
        array = random.standard_normal(shape, np.float32) / shape[0] ** 0.5
        weights.append(numpy_helper.from_array(array, f"weight{len(weights)}"))
        return weights[-1].name

    def node(op: str, *inputs: str) -> str:
        nodes.append(helper.make_node(op, inputs, [f"value{len(nodes)}"]))
        return nodes[-1].output[0]

    def linear(x: str, k: int, n: int) -> str:
        return node("Add", node("MatMul", x, weight(k, n)), weight(n))

    x = "x"
    for _ in range(layers):
        hidden = node("Gelu", linear(node("LayerNormalization", x, weight(width)), width, 4 * width))
        x = node("Add", x, linear(hidden, 4 * width, width))
    first = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", "length", width])
    last = helper.make_tensor_value_info(x, TensorProto.FLOAT, ["batch", "length", width])
    graph = helper.make_graph(nodes, "blocks", [first], [last], weights)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])


def main(options: list[str]) -> int:
    """`options` are those of `kernelgen bench`."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        print(f"Fetching {MODEL} (90 MB) from the Hugging Face hub.", flush=True)
        name = "minilm.onnx"
        try:
            Path(name).symlink_to(hf_hub_download(MODEL, "onnx/model.onnx"))
        except Exception as error:  # the hub, its HTTP library and its storage each raise their own kinds
            print(f"It cannot be downloaded ({type(error).__name__}), so this uses a model with random weights.")
            name = "made-up.onnx"
            onnx.save(made_up(), name)
        print(f"$ kernelgen bench {name}", *options, flush=True)
        return cli.main(["bench", name, *options])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
