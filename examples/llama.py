"""A Llama-style decoder from the Hugging Face hub as a graph config, so that it needs no export to ONNX."""

import json
from pathlib import Path

import ml_dtypes  # noqa: F401 - teaches NumPy the bfloat16 that safetensors asks it for
import numpy as np
from safetensors.numpy import load_file

from kernelgen_client.onnx import InferenceSession

TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


def load(folder: Path, **options) -> InferenceSession:
    """The session takes `input_ids`, and gives the `logits` after the last of them."""
    settings = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    rope = settings.get("rope_parameters") or {
        "rope_theta": settings["rope_theta"],
        **(settings.get("rope_scaling") or {}),
    }
    if settings["model_type"] != "llama" or rope.get("rope_type", "default") != "default":
        raise ValueError(f"{folder} is not a Llama with plain rotary embeddings")
    width = settings.get("head_dim") or settings["hidden_size"] // settings["num_attention_heads"]
    angles = np.arange(settings["max_position_embeddings"])[:, None] * rope["rope_theta"] ** (
        np.arange(0, -width, -2) / width
    )
    tensors = load_file(folder / "model.safetensors") | {
        "cos": np.cos(angles, dtype="f4"),
        "sin": np.sin(angles, dtype="f4"),
    }
    weights = [{"name": name, "dtype": TYPES[x.dtype.name], "shape": x.shape} for name, x in tensors.items()]
    return InferenceSession(graph(settings, width) | {"weights": weights}, initializers=tensors, **options)


def graph(settings: dict, width: int) -> dict:
    nodes, pasts, presents, shared = [], [], [], settings["num_key_value_heads"]

    def node(op: str, *inputs: str, name: str = "", more: tuple[str, ...] = (), domain: str = "", **attributes) -> str:
        outputs = [name or str(len(nodes)), *more]
        nodes.append(
            {"op": op, "name": name, "domain": domain, "inputs": inputs, "outputs": outputs, "attributes": attributes}
        )
        return outputs[0]

    def weight(name: str) -> str:
        return node("Cast", f"{name}.weight", to=1)

    def linear(x: str, layer: str, name: str = "") -> str:
        return node("MatMul", x, node("Transpose", weight(layer)), name=name or layer)

    def norm(x: str, layer: str) -> str:
        return node("RMSNormalization", x, weight(layer), epsilon=settings["rms_norm_eps"])

    total = node("Add", node("Shape", "past.0.key", start=2, end=3), node("Shape", "input_ids", start=1))
    lengths = node("Cast", node("Add", total, "last"), to=6), node("Cast", total, to=6)
    x = node("Gather", weight("model.embed_tokens"), "input_ids")
    for index in range(settings["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        past, present = ([f"{side}.{index}.{part}" for part in ("key", "value")] for side in ("past", "present"))
        pasts, presents, normal = pasts + past, presents + present, norm(x, f"{layer}.input_layernorm")
        mixed = node(
            "GroupQueryAttention", *(linear(normal, f"{layer}.self_attn.{part}_proj") for part in "qkv"),
            *past, *lengths, "cos", "sin", more=present, domain="com.microsoft",
            num_heads=settings["num_attention_heads"], kv_num_heads=shared, do_rotary=1,
        )  # fmt: skip
        x = node("Add", x, linear(mixed, f"{layer}.self_attn.o_proj"))
        normal = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (linear(normal, f"{layer}.mlp.{part}_proj") for part in ("gate", "up"))
        x = node("Add", x, linear(node("Mul", node("Mul", gate, node("Sigmoid", gate)), up), f"{layer}.mlp.down_proj"))
    head = "model.embed_tokens" if settings["tie_word_embeddings"] else "lm_head"
    logits = linear(norm(node("Gather", x, "last", axis=1), "model.norm"), head, "logits")
    inputs = [{"name": name, "shape": [1, shared, "past", width]} for name in pasts]
    return {
        "op": "graph",
        "opset": {"": 23, "com.microsoft": 1},
        "inputs": [{"name": "input_ids", "dtype": "s64", "shape": [1, "length"]}, *inputs],
        "constants": [{"name": "last", "dtype": "s64", "shape": [], "values": [-1]}],
        "nodes": nodes,
        "outputs": [logits, *presents],
    }
