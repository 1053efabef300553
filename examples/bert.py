"""A BERT encoder whose every matrix product is a kernel. NumPy does the look-ups, the softmax and the layer norms."""

import functools
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kernelgen_client import Client, Kernel

VIEW = {"strided": True}  # one head of a wider array, used in place
RESIDUAL = {"op": "add", "arg": "residual"}


@dataclass
class LayerNorm:
    weight: np.ndarray
    bias: np.ndarray
    epsilon: float

    def __call__(self, x: np.ndarray) -> np.ndarray:
        x -= x.mean(-1, keepdims=True)
        x /= np.sqrt(np.square(x).mean(-1, keepdims=True) + self.epsilon)
        x *= self.weight
        x += self.bias
        return x


@dataclass
class Layer:
    query_key_value: Kernel
    attention_output: Kernel
    attention_norm: LayerNorm
    expand: Kernel
    contract: Kernel
    output_norm: LayerNorm


class Encoder:
    """Fetches its kernels once. Every length in them is null, so it keeps no client and never needs another."""

    def __init__(self, client: Client, settings: dict, tensors: dict[str, np.ndarray]) -> None:
        fetch = functools.cache(client.kernel)  # by JSON text: all layers share their kernels

        def matmul(**fields: object) -> Kernel:
            return fetch(json.dumps({"op": "matmul", "m": None, **fields}))

        def linear(*names: str, then: Sequence[object] = ()) -> Kernel:
            weights, bias = (np.concatenate([tensors[f"{name}.{x}"] for name in names]) for x in ("weight", "bias"))
            n, k = weights.shape
            kernel = matmul(n=n, k=k, weights={"transposed": True, "const": True}, bias="f32", post_ops=then)
            return kernel.bind(weights=weights, bias=bias)

        def norm(name: str) -> LayerNorm:
            return LayerNorm(tensors[f"{name}.weight"], tensors[f"{name}.bias"], settings["layer_norm_eps"])

        self.heads = settings["num_attention_heads"]
        self.words, self.positions, token_types = (
            tensors[f"embeddings.{kind}_embeddings.weight"] for kind in ("word", "position", "token_type")
        )
        self.positions = self.positions + token_types[0]
        self.embedding_norm = norm("embeddings.LayerNorm")
        self.layers = [
            Layer(
                linear(*(f"{layer}.attention.self.{part}" for part in ("query", "key", "value"))),
                linear(f"{layer}.attention.output.dense", then=[RESIDUAL]),
                norm(f"{layer}.attention.output.LayerNorm"),
                linear(f"{layer}.intermediate.dense", then=[settings["hidden_act"]]),
                linear(f"{layer}.output.dense", then=[RESIDUAL]),
                norm(f"{layer}.output.LayerNorm"),
            )
            for layer in (f"encoder.layer.{index}" for index in range(settings["num_hidden_layers"]))
        ]
        width = settings["hidden_size"] // self.heads
        scale, normalise = {"op": "linear", "alpha": width**-0.5}, {"op": "div", "arg": "total", "broadcast": "row"}
        keys = VIEW | {"transposed": True}
        self.score = matmul(batch=self.heads, n=None, k=width, src=VIEW, weights=keys, post_ops=[scale])
        self.mix = matmul(batch=self.heads, n=width, k=None, weights=VIEW, dst=VIEW, post_ops=[normalise])
        self.kernel_count = fetch.cache_info().currsize

    def __call__(self, sentences: Sequence[Sequence[int]]) -> np.ndarray:
        """One unit vector for each list of tokens. The sentences lie end to end, without padding."""
        ends = itertools.accumulate(map(len, sentences), initial=0)
        spans = [slice(start, end) for start, end in itertools.pairwise(ends)]
        x = self.embedding_norm(np.concatenate([self.words[ids] + self.positions[: len(ids)] for ids in sentences]))
        for layer in self.layers:
            attended = self._attend(layer.query_key_value(x), spans)
            x = layer.attention_norm(layer.attention_output(attended, residual=x))
            x = layer.output_norm(layer.contract(layer.expand(x), residual=x))
        means = np.stack([x[span].mean(0) for span in spans])
        return means / np.linalg.norm(means, axis=1, keepdims=True)

    def _attend(self, projected: np.ndarray, spans: list[slice]) -> np.ndarray:
        tokens = len(projected)
        query, key, value = projected.reshape(tokens, 3, self.heads, -1).transpose(1, 2, 0, 3)
        attended = np.empty((tokens, self.heads, query.shape[-1]), np.float32)
        for span in spans:
            scores = self.score(query[:, span], key[:, span])
            scores -= scores.max(-1, keepdims=True)
            np.exp(scores, out=scores)
            self.mix(scores, value[:, span], total=scores.sum(-1), dst=attended[span].swapaxes(0, 1))
        return attended.reshape(tokens, -1)
