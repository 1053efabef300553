"""A Llama-style decoder whose every matrix product is a kernel, on compressed weights if asked."""

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from kernelgen_client import Client, Kernel
from kernelgen_client.quantize import compress

GROUPS = {"s8": 64, "u8": 64, "u4": 32, "s4": 32, "nf4": 32, "f4_e2m1": 32}
VIEW = {"strided": True}  # the filled part of a cache, used in place


@dataclass
class Layer:
    attention_gain: np.ndarray
    query_key_value: Kernel
    attention_output: Kernel
    feed_forward_gain: np.ndarray
    up: Kernel
    gate: Kernel
    down: Kernel


def prepare(weights: np.ndarray, dtype: str) -> tuple[dict, dict[str, np.ndarray]]:
    """The config and the const arguments of a linear layer."""
    if dtype == "f32":
        n, k = weights.shape
        config = {"op": "matmul", "m": None, "n": n, "k": k, "weights": {"transposed": True, "const": True}}
        return config, {"weights": weights}
    quantize = GROUPS[dtype] if dtype[0] in "su" else None  # integer weights multiply an integer src fastest
    return compress(weights, dtype, transposed=True, group=GROUPS[dtype], quantize=quantize)


class Decoder:
    """Fetches its kernels once. The prompt's and the cache's lengths are null in them, so it keeps no client."""

    def __init__(self, client: Client, settings: dict, tensors: dict[str, np.ndarray], dtype: str) -> None:
        fetch = functools.cache(client.kernel)  # by JSON text: all layers share their kernels

        def linear(*names: str, then: Sequence[object] = ()) -> Kernel:
            config, arguments = prepare(np.concatenate([tensors[f"{name}.weight"] for name in names]), dtype)
            return fetch(json.dumps(config | {"post_ops": then})).bind(**arguments)

        self.embeddings, self.final_gain = tensors["model.embed_tokens.weight"], tensors["model.norm.weight"]
        self.layers = [
            Layer(
                tensors[f"{layer}.input_layernorm.weight"],
                linear(*(f"{layer}.self_attn.{part}_proj" for part in "qkv")),
                linear(f"{layer}.self_attn.o_proj", then=["sum"]),
                tensors[f"{layer}.post_attention_layernorm.weight"],
                linear(f"{layer}.mlp.up_proj"),
                linear(f"{layer}.mlp.gate_proj", then=["silu", {"op": "mul", "arg": "up"}]),
                linear(f"{layer}.mlp.down_proj", then=["sum"]),
            )
            for layer in (f"model.layers.{index}" for index in range(settings["num_hidden_layers"]))
        ]
        self.head = linear("model.embed_tokens" if settings["tie_word_embeddings"] else "lm_head")

        self.heads, self.shared_heads = settings["num_attention_heads"], settings["num_key_value_heads"]
        self.width, self.epsilon = settings["hidden_size"] // self.heads, settings["rms_norm_eps"]
        self.frequencies = settings["rope_theta"] ** -np.linspace(0, 1, self.width // 2, endpoint=False)
        attention = {"op": "matmul", "batch": self.shared_heads, "m": None}
        score = {"n": None, "k": self.width, "weights": VIEW, "post_ops": [{"op": "linear", "alpha": self.width**-0.5}]}
        mix = {"n": self.width, "k": None, "weights": VIEW}
        mix["post_ops"] = [{"op": "div", "arg": "total", "broadcast": "row"}]
        self.score, self.mix = (fetch(json.dumps(attention | fields)) for fields in (score, mix))
        self.kernel_count = fetch.cache_info().currsize

    def start(self, capacity: int) -> Callable[[Sequence[int]], np.ndarray]:
        """A function that appends tokens to a new text, `capacity` in all, and gives the next token's logits."""
        keys = np.empty((len(self.layers), self.shared_heads, self.width, capacity), np.float32)
        values = np.empty((len(self.layers), self.shared_heads, capacity, self.width), np.float32)
        cache, length = list(zip(keys, values, strict=True)), 0

        def append(tokens: Sequence[int]) -> np.ndarray:
            nonlocal length
            x = self._advance(tokens, length, cache)
            length += len(tokens)
            return self.head(self._norm(x[-1:], self.final_gain))[0]

        return append

    def _advance(self, tokens: Sequence[int], start: int, cache: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        count, end = len(tokens), start + len(tokens)
        angles = np.arange(start, end)[:, None, None, None] * self.frequencies
        cos, sin = np.cos(angles).astype(np.float32), (np.sin(angles) * [[-1], [1]]).astype(np.float32)
        x = self.embeddings[tokens]
        for layer, (keys, values) in zip(self.layers, cache, strict=True):
            heads = layer.query_key_value(self._norm(x, layer.attention_gain)).reshape(count, -1, self.width)
            halves = heads[:, : -self.shared_heads].reshape(count, -1, 2, self.width // 2)
            rotated = (halves * cos + halves[:, :, ::-1] * sin).reshape(count, -1, self.width)
            keys[:, :, start:end] = rotated[:, self.heads :].transpose(1, 2, 0)
            values[:, start:end] = heads[:, -self.shared_heads :].swapaxes(0, 1)
            layer.attention_output(self._attend(rotated[:, : self.heads], keys[:, :, :end], values[:, :end]), dst=x)
            normal = self._norm(x, layer.feed_forward_gain)
            layer.down(layer.gate(normal, up=layer.up(normal)), dst=x)
        return x

    def _attend(self, queries: np.ndarray, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The query heads that share a key head are rows of one product."""
        count, length = len(queries), values.shape[1]
        scores = self.score(queries.swapaxes(0, 1).reshape(self.shared_heads, -1, self.width), keys)
        if count > 1:
            future = np.triu(np.ones((count, length), bool), length - count + 1)
            scores.reshape(self.heads, count, length)[:, future] = -np.inf
        scores -= scores.max(-1, keepdims=True)
        np.exp(scores, out=scores)
        mixed = self.mix(scores, values, total=scores.sum(-1))
        return mixed.reshape(self.heads, count, self.width).swapaxes(0, 1).reshape(count, -1)

    def _norm(self, x: np.ndarray, gain: np.ndarray) -> np.ndarray:
        return x * gain / np.sqrt(np.square(x).sum(-1, keepdims=True) / x.shape[-1] + self.epsilon)
