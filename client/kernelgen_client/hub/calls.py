"""A call of a Transformers model as a function from named tensors to named tensors, with its caches among both."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch._prims_common import is_contiguous_or_false
from torch.overrides import TorchFunctionMode
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from kernelgen_client.errors import ConfigError
from kernelgen_client.torch.exporting import REMEDY

PAST = "past_key_values"
PRESENT = "present"
ENCODED = "encoder_hidden_states"
Tensors = Mapping[str, Tensor]


class _WholeLayer(DynamicLayer):  # type: ignore[misc]
    """Keeps every token, as a mask can hide those outside a window. It never asks whether it is empty: that guards."""

    keys: Tensor
    values: Tensor
    is_initialized: bool

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.keys = torch.cat([self.keys, keys], dim=2) if self.is_initialized else keys
        self.values = torch.cat([self.values, values], dim=2) if self.is_initialized else values
        self.is_initialized = True
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self.keys.shape[2] if self.is_initialized else 0


class _AlwaysCopying(TorchFunctionMode):
    """Copies the operands of functions that would ask whether they must, and so guard that a length is not 1.

    The graph compiler chooses its own layouts, so these copies cost nothing.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.contiguous:
            return _contiguous(args[0])
        if function in (Tensor.reshape, Tensor.matmul, Tensor.__matmul__, torch.reshape, torch.matmul):
            args = [_contiguous(x) if isinstance(x, Tensor) else x for x in args]
        return function(*args, **kwargs or {})


def _contiguous(x: Tensor) -> Tensor:
    return x if is_contiguous_or_false(x) else x.clone(memory_format=torch.contiguous_format)


def check_layers(config: Any) -> None:
    """Refuses a model with other state than keys and values."""
    for number, layer in enumerate(DynamicCache(config=config).layers):
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise ConfigError(
                f"model: layer {number} keeps a {type(layer).__name__}, and a file has only caches of keys and "
                f"values. {REMEDY}"
            )


def _cache(given: Tensors, kind: str) -> Any:
    """`kind` is empty, or has the part of a name that tells an encoder-decoder's two caches apart."""
    cache = DynamicCache()
    cache.layer_class_to_replicate = _WholeLayer
    while f"{PAST}.{len(cache)}{kind}.key" in given:
        stem = f"{PAST}.{len(cache)}{kind}"
        cache.update(given[f"{stem}.key"], given[f"{stem}.value"], len(cache))
    return cache


def _presents(cache: Any, kind: str) -> dict[str, Tensor]:
    presents = {}
    for number, layer in enumerate(cache.layers):
        if not layer.is_initialized:
            raise NotImplementedError(f"layer {number} keeps no keys and values, and a later one does")
        presents[f"{PRESENT}.{number}{kind}.key"] = layer.keys
        presents[f"{PRESENT}.{number}{kind}.value"] = layer.values
    return presents


class ModelCall(nn.Module):
    """It takes and gives tensors by their names in the file. Caches that are not given start empty."""

    def __init__(self, model: Any, limit: int | None) -> None:
        super().__init__()
        self.limit = limit
        self.model = model

    def forward(self, **given: Tensor) -> dict[str, Tensor]:
        def kept_rows(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            return arguments[0][:, given["logits_to_keep"]]

        with self.model.get_output_embeddings().register_forward_pre_hook(kept_rows), _AlwaysCopying():
            outputs = self._translate(given) if self.model.config.is_encoder_decoder else self._continue(given)
        keys = next((x for name, x in outputs.items() if name.startswith(PRESENT)), None)
        if self.limit and keys is not None:
            torch._check(keys.shape[2] <= self.limit)
        return outputs

    def _continue(self, given: Tensors) -> dict[str, Tensor]:
        cache = _cache(given, "")
        result = self.model(input_ids=given["input_ids"], cache=cache, use_cache=True, return_dict=True)
        return {"logits": result.logits} | _presents(cache, "")

    def _translate(self, given: Tensors) -> dict[str, Tensor]:
        own = _cache(given, ".decoder")
        cross = _cache(given, ".encoder")
        cache = EncoderDecoderCache(own, DynamicCache())
        cache.cross_attention_cache = cross
        cache.is_updated = dict.fromkeys(range(len(cross)), True)
        if ENCODED in given:
            source = {"encoder_outputs": BaseModelOutput(last_hidden_state=given[ENCODED])}
        else:
            source = {self.model.main_input_name: given[encoder_input(self.model)]}
        result = self.model(
            **source, decoder_input_ids=given["input_ids"], cache=cache, use_cache=True, return_dict=True
        )
        outputs = {"logits": result.logits} | _presents(own, ".decoder")
        if ENCODED not in given:
            outputs |= _presents(cross, ".encoder") | {ENCODED: result.encoder_last_hidden_state}
        return outputs


def encoder_input(model: Any) -> str:
    """The file's name for the encoder's input."""
    return "encoder_input_ids" if model.main_input_name == "input_ids" else str(model.main_input_name)
