"""Traces a model's calls, and makes one graph of them.

A decoder is one trace. An encoder-decoder has two, as the sides of a branch: a first call, which runs the encoder and
gives cross attention's keys and values, and a later call, which takes those.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode

from kernelgen_client.errors import ConfigError
from kernelgen_client.hub.attention import IMPLEMENTATION
from kernelgen_client.hub.calls import ENCODED, PAST, PRESENT, ModelCall, Tensors, check_layers, encoder_input
from kernelgen_client.hub.checkpoint import Checkpoint
from kernelgen_client.models.source import Initializer, NodeArg, Source
from kernelgen_client.models.tensors import type_text
from kernelgen_client.torch.builder import OPSET, TYPES
from kernelgen_client.torch.exporting import REMEDY, WEIGHTS, FreeAxes, FreeSize, source_of, untraceable

FLAG = "use_cache_branch"
_TOKENS = FreeSize("tokens", 1)
_KEPT = FreeSize("kept", 0)
_PAST = FreeSize("past", 0)
_ENCODER_LENGTH = FreeSize("encoder_length", 1)
_ENCODER_PAST = FreeSize("encoder_past", 1)  # but 0 in a first call, which does not read those inputs
_TYPICAL = {_TOKENS: 128, _KEPT: 1, _PAST: 512, _ENCODER_LENGTH: 128, _ENCODER_PAST: 128}
_FREE_AXES = {"input_ids": {1: _TOKENS}, "logits_to_keep": {0: _KEPT}, "encoder_input_ids": {1: _ENCODER_LENGTH}}
Json = dict[str, Any]


def source_of_checkpoint(checkpoint: Checkpoint, limit: int | None) -> Source:
    """The graph refuses a call that would make the cache longer than the `limit`."""
    model = checkpoint.model
    check_layers(model.config)
    model.set_attn_implementation(IMPLEMENTATION)  # a model that predates the interface keeps its own code
    assembly = _Assembly(checkpoint, limit)
    tokens = {"input_ids": torch.zeros(1, 3, dtype=torch.int64), "logits_to_keep": torch.zeros(2, dtype=torch.int64)}
    if not model.config.is_encoder_decoder:
        body = assembly.traced(tokens | assembly.state_after(tokens), "")
        return assembly.source(body)

    first_feed = tokens | {encoder_input(model): _encoder_sample(model)}
    state = assembly.state_after(first_feed)
    first = assembly.traced(first_feed, "first/")
    later = assembly.traced(tokens | state, "later/")
    if any(ENCODED in node["inputs"] for node in later["nodes"]):
        raise ConfigError(f"model: its cross attention does not keep its keys and values. {REMEDY}")
    first["outputs"].remove(f"first/{ENCODED}")
    outputs = [name.removeprefix("first/") for name in first["outputs"]]
    for name in outputs[len(later["outputs"]) :]:  # as in optimum's exports, a later call gives them empty
        _, heads, _, size = state[name.replace(PRESENT, PAST)].shape
        later["constants"].append({"name": f"later/{name}", "shape": [1, heads, 0, size], "values": []})
        later["outputs"].append(f"later/{name}")
    del assembly.inputs[ENCODED]
    assembly.inputs[FLAG] = {"name": FLAG, "dtype": "bool", "shape": [1]}
    sides = {"then_branch": later, "else_branch": first}
    branch = {"op": "If", "inputs": [FLAG], "outputs": outputs, "attributes": sides}
    return assembly.source({"nodes": [branch], "outputs": outputs})


def _encoder_sample(model: Any) -> Tensor:
    """A spectrogram is as long as makes the encoder's strided convolutions fill its table of positions."""
    config = model.config
    if model.main_input_name == "input_ids":
        return torch.zeros(1, 5, dtype=torch.int64)
    if not (hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions")):
        raise ConfigError(
            f"model: its encoder takes {model.main_input_name}, and a file's takes tokens or a spectrogram of one "
            f"length. {REMEDY}"
        )
    stride = math.prod(layer.stride[0] for layer in model.get_encoder().modules() if isinstance(layer, nn.Conv1d))
    return torch.zeros(1, config.num_mel_bins, config.max_source_positions * stride)


def _free_axes(name: str, is_text: bool) -> FreeAxes:
    """`is_text` is true if the encoder's length is free."""
    if name.startswith(PAST) and ".encoder." not in name:
        return {2: _PAST}
    if name.startswith(PAST) and is_text:
        return {2: _ENCODER_PAST}
    if name == ENCODED and is_text:
        return {1: _ENCODER_PAST}
    return _FREE_AXES.get(name, {})


class _Assembly:
    """The inputs, sizes and weights that the traces share."""

    def __init__(self, checkpoint: Checkpoint, limit: int | None) -> None:
        self._checkpoint = checkpoint
        self._call = ModelCall(checkpoint.model, limit)
        self.inputs: dict[str, Json] = {}
        self._sizes: dict[str, Json] = {}
        self._weights: dict[str, Initializer] = {}
        self._names: dict[int, str] = {}  # of the weights, by their tensors' addresses

    def state_after(self, feed: Tensors) -> dict[str, Tensor]:
        """Inputs of the shapes that follow a first call. Finding those computes nothing."""
        try:
            with FakeTensorMode(allow_non_fake_inputs=True) as mode, torch.no_grad():
                outputs = self._call(**{name: mode.from_tensor(x) for name, x in feed.items()})
        except Exception as error:
            raise untraceable(self._checkpoint.model, error) from error
        del outputs["logits"]
        if not any(name.startswith(PRESENT) for name in outputs):
            raise ConfigError(
                "model: it keeps no keys and values, so it is no decoder. "
                "Load it, and write its file with `kernelgen_client.torch.export`"
            )
        return {name.replace(PRESENT, PAST): torch.zeros(x.shape) for name, x in outputs.items()}

    def traced(self, feed: Tensors, prefix: str) -> Json:
        """The body of a graph for such calls. The names of its outputs start with `prefix`."""
        is_text = self._checkpoint.model.main_input_name == "input_ids"
        free = {name: _free_axes(name, is_text) for name in feed}
        source = source_of(self._call, ((), dict(feed)), free, self._checkpoint.model)
        config = source.config
        for declared in config["inputs"]:
            self._declare(declared, free[declared["name"]], config["sizes"])
        nodes = [self._weight(name, weight, prefix) for name, weight in source.weights.items()] + config["nodes"]
        for node in nodes[-len(config["outputs"]) :]:
            node["outputs"] = [prefix + name for name in node["outputs"]]
        outputs = [prefix + name for name in config["outputs"]]
        return {"constants": config["constants"], "nodes": nodes, "outputs": outputs}

    def _declare(self, declared: Json, free: FreeAxes, traced_sizes: Mapping[str, Json]) -> None:
        shape = list(declared["shape"])
        for axis, size in free.items():
            bounds = traced_sizes[shape[axis]]
            least = 0 if size == _ENCODER_PAST else size.least
            most = min(bounds["max"], self._sizes.get(size.name, bounds)["max"])
            self._sizes[size.name] = {"min": least, "max": most, "typical": min(_TYPICAL[size], most)}
            shape[axis] = size.name
        self.inputs[declared["name"]] = declared | {"shape": shape}

    def _weight(self, traced_name: str, weight: Initializer, prefix: str) -> Json:
        """Adds a weight, in the checkpoint's type. Returns the node that gives it as the trace knows it."""
        path = traced_name.removeprefix(f"{WEIGHTS}model.")
        model = self._checkpoint.model
        owner, _, attribute = path.rpartition(".")
        tensor = getattr(model.get_submodule(owner), attribute, None) if path != traced_name else None
        name = prefix + path.lstrip("/")
        if isinstance(tensor, Tensor) and (matrix := self._checkpoint.initializer(tensor)):
            name = self._names.setdefault(tensor.data_ptr(), path)
            self._weights[name] = matrix
            to_f32 = {"to": TYPES[torch.float32][1]}
            return {"op": "Cast", "inputs": [name], "outputs": [traced_name], "attributes": to_f32}
        if isinstance(tensor, nn.Parameter):
            name = self._names.setdefault(id(tensor), path)
        self._weights[name] = weight
        return {"op": "Identity", "inputs": [name], "outputs": [traced_name]}

    def source(self, body: Json) -> Source:
        inputs = list(self.inputs.values())
        config = {"op": "graph", "opset": OPSET, "inputs": inputs, "sizes": self._sizes, **body}
        declared = {x["name"]: NodeArg(x["name"], type_text(x["dtype"]), x["shape"]) for x in inputs}
        return Source(config, self._weights, declared)
