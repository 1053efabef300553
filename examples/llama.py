"""A Llama-style decoder from the Hugging Face hub as a graph config, so that it needs no export to ONNX."""

import json
from pathlib import Path

import ml_dtypes  # noqa: F401 - teaches NumPy the bfloat16 that safetensors asks it for
import numpy as np
from safetensors.numpy import load_file

from kernelgen_client.onnx import InferenceSession

TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
FLOAT = 1  # ONNX's numbers for these types
INT32 = 6


def load(folder: Path, **options) -> InferenceSession:
    """The session takes `input_ids`, and gives the `logits` after the last of them."""
    settings = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    rope = settings.get("rope_parameters")
    if not rope:  # saved by Transformers 4
        rope = {"rope_theta": settings["rope_theta"]} | (settings.get("rope_scaling") or {})
    if settings["model_type"] != "llama" or rope.get("rope_type", "default") != "default":
        raise ValueError(f"{folder} is not a Llama with plain rotary embeddings")
    width = settings.get("head_dim") or settings["hidden_size"] // settings["num_attention_heads"]
    frequencies = rope["rope_theta"] ** (np.arange(0, -width, -2) / width)
    angles = np.outer(np.arange(settings["max_position_embeddings"]), frequencies)
    tensors = load_file(folder / "model.safetensors")
    tensors["cos"] = np.cos(angles, dtype=np.float32)
    tensors["sin"] = np.sin(angles, dtype=np.float32)
    weights = [{"name": name, "dtype": TYPES[x.dtype.name], "shape": x.shape} for name, x in tensors.items()]
    return InferenceSession(graph(settings, width) | {"weights": weights}, initializers=tensors, **options)


def graph(settings: dict, width: int) -> dict:
    nodes = []
    pasts = []
    presents = []
    kv_heads = settings["num_key_value_heads"]

    def node(op: str, *inputs: str, name: str = "", more: tuple[str, ...] = (), domain: str = "", **attributes) -> str:
        outputs = [name or str(len(nodes)), *more]
        nodes.append(
            {"op": op, "name": name, "domain": domain, "inputs": inputs, "outputs": outputs, "attributes": attributes}
        )
        return outputs[0]

    def weight(name: str) -> str:
        return node("Cast", f"{name}.weight", to=FLOAT)

    def linear(x: str, layer: str, name: str = "") -> str:
        return node("MatMul", x, node("Transpose", weight(layer)), name=name or layer)

    def norm(x: str, layer: str) -> str:
        return node("RMSNormalization", x, weight(layer), epsilon=settings["rms_norm_eps"])

    total = node("Add", node("Shape", "past.0.key", start=2, end=3), node("Shape", "input_ids", start=1))
    lengths = node("Cast", node("Add", total, "last"), to=INT32), node("Cast", total, to=INT32)
    x = node("Gather", weight("model.embed_tokens"), "input_ids")
    for index in range(settings["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        past = (f"past.{index}.key", f"past.{index}.value")
        present = (f"present.{index}.key", f"present.{index}.value")
        pasts += past
        presents += present
        normal = norm(x, f"{layer}.input_layernorm")
        mixed = node(
            "GroupQueryAttention", *(linear(normal, f"{layer}.self_attn.{part}_proj") for part in "qkv"),
            *past, *lengths, "cos", "sin", more=present, domain="com.microsoft",
            num_heads=settings["num_attention_heads"], kv_num_heads=kv_heads, do_rotary=1,
        )  # fmt: skip
        x = node("Add", x, linear(mixed, f"{layer}.self_attn.o_proj"))
        normal = norm(x, f"{layer}.post_attention_layernorm")
        gate = linear(normal, f"{layer}.mlp.gate_proj")
        up = linear(normal, f"{layer}.mlp.up_proj")
        x = node("Add", x, linear(node("Mul", node("Mul", gate, node("Sigmoid", gate)), up), f"{layer}.mlp.down_proj"))
    head = "model.embed_tokens" if settings["tie_word_embeddings"] else "lm_head"
    logits = linear(norm(node("Gather", x, "last", axis=1), "model.norm"), head, "logits")
    inputs = [{"name": name, "shape": [1, kv_heads, "past", width]} for name in pasts]
    return {
        "op": "graph",
        "opset": {"": 23, "com.microsoft": 1},
        "inputs": [{"name": "input_ids", "dtype": "s64", "shape": [1, "length"]}, *inputs],
        "constants": [{"name": "last", "dtype": "s64", "shape": [], "values": [-1]}],
        "nodes": nodes,
        "outputs": [logits, *presents],
    }
