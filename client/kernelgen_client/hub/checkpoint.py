"""Loads a Transformers model in f32, without reading its matrices.

Transformers is given a *stand-in* for each matrix: an f32 tensor of that shape, whose memory is never touched. It
renames and ties those as it would the real ones, and so shows which matrix of the files each parameter is. A matrix is
read only when it is packed, in the type that the file has.
"""

import hashlib
import json
import math
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import cached_file

from kernelgen_client.errors import ConfigError
from kernelgen_client.models.source import Initializer
from kernelgen_client.torch import weights
from kernelgen_client.torch.builder import TYPES
from kernelgen_client.torch.model import cause_of

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_STAND_IN_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_FEWEST_ELEMENTS = 1024  # a smaller tensor is simply read


class _FileTensor(NamedTuple):
    path: str
    name: str

    def mapped(self) -> Tensor:
        """Maps the file anew, so that the pages which are read leave memory together with the tensor."""
        if not self.path.endswith(".safetensors"):
            return _unpickled(self.path)[self.name]
        with safe_open(self.path, framework="pt") as file:
            tensor: Tensor = file.get_tensor(self.name)
        return tensor

    def write(self, address: int) -> None:
        weights.write(self.mapped(), address)


def _unpickled(path: str) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    return tensors


def _tensors_in(path: str) -> list[_FileTensor]:
    try:
        if not path.endswith(".safetensors"):
            return [_FileTensor(path, name) for name in _unpickled(path)]
        with safe_open(path, framework="pt") as file:
            return [_FileTensor(path, name) for name in file.keys()]  # noqa: SIM118  (it is no dict)
    except (SafetensorError, RuntimeError, pickle.UnpicklingError) as error:
        raise ConfigError(
            f"{path} is damaged, holds more than tensors, or is a pointer for `git lfs pull`: {cause_of(error)}"
        ) from None


class Checkpoint:
    """A folder, or a repository on the hub. None of its own code is ever run."""

    def __init__(self, place: str) -> None:
        self.place = place
        self.config = self._read_config()
        self._matrices: dict[int, tuple[Tensor, _FileTensor]] = {}  # the stand-ins, by their addresses
        self._class = self._model_class()
        tensors = [tensor for path in self._weight_paths() for tensor in _tensors_in(path)]
        given = self._with_stand_ins(tensors)
        self.model = self._loaded(given)
        held = list(self.model.state_dict().values())
        if any(not self._origin(x) and x.isposinf().any() for x in held):  # it has split, joined or turned stand-ins
            kept = {x.data_ptr() for x in held if self._origin(x)}
            given |= {x.name: _widened(x.mapped()) for x in tensors if given[x.name].data_ptr() not in kept}
            self.model = self._loaded(given)

    def file(self, name: str) -> str | None:
        """The path of one of its files, which is downloaded if need be. None if it has no such file."""
        with self.reading(name):
            path: str | None = cached_file(self.place, name, _raise_exceptions_for_missing_entries=False)
        return path

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """Turns the many errors of Transformers' readers into one."""
        try:
            yield
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(f"{self.place}: cannot read {what}: {cause_of(error)}") from error

    def initializer(self, tensor: Tensor) -> Initializer | None:
        """The matrix for which this parameter stands, if it is a stand-in."""
        origin = self._origin(tensor)
        return Initializer(TYPES[origin.mapped().dtype][0], tuple(tensor.shape), origin.write) if origin else None

    def _origin(self, tensor: Tensor) -> _FileTensor | None:
        if tensor.data_ptr() not in self._matrices:
            return None
        stand_in, origin = self._matrices[tensor.data_ptr()]
        return origin if (tensor.shape, tensor.stride()) == (stand_in.shape, stand_in.stride()) else None

    def _read_config(self) -> Any:
        if not (path := self.file("config.json")):
            raise ConfigError(f"{self.place} has no config.json, so it is no Transformers model")
        with self.reading("config.json"), open(path, "rb") as file:
            fields = json.load(file)
            kind = fields.get("model_type")
            if kind not in transformers.CONFIG_MAPPING:
                raise ConfigError(
                    f"{self.place}: Transformers {transformers.__version__} has no model of the type {kind!r}, and a "
                    "repository's own code is never run. Upgrade Transformers, or load the model and `export` it"
                )
            if fields.get("quantization_config"):
                raise ConfigError(
                    f"{self.place} is quantised. Compile the original, and compress it with `weights` or --weights"
                )
            return transformers.CONFIG_MAPPING[kind].from_pretrained(self.place)

    def _model_class(self) -> Any:
        tables = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING]
        if self.config.is_encoder_decoder:
            tables = [
                transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
                transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
            ]
        for table in tables:
            if type(self.config) in table:
                return table[type(self.config)]
        raise ConfigError(
            f"{self.place}: a {self.config.model_type} model does not generate text from text or speech. "
            "Load it, and write its file with `kernelgen_client.torch.export`"
        )

    def _weight_paths(self) -> list[str]:
        for whole in _WEIGHT_FILES:
            if path := self.file(whole):
                return [path]
            if index := self.file(f"{whole}.index.json"):
                with self.reading(os.path.basename(index)), open(index, "rb") as file:
                    names = sorted(set(json.load(file)["weight_map"].values()))
                return [self._shard(name) for name in names]
        raise ConfigError(f"{self.place} has no weights: neither {' nor '.join(_WEIGHT_FILES)}, whole or in shards")

    def _shard(self, name: str) -> str:
        if not (path := self.file(name)):
            raise ConfigError(f"{self.place} lacks the shard {name}")
        return path

    def _with_stand_ins(self, tensors: list[_FileTensor]) -> dict[str, Tensor]:
        """Transformers ties two tables of tokens only if they are equal, so equal ones get one stand-in."""
        vocabulary = getattr(self.config.get_text_config(), "vocab_size", None)
        stand_ins: dict[object, Tensor] = {}
        given = {}
        for origin in tensors:
            real = origin.mapped()
            if real.dtype not in _STAND_IN_TYPES or real.ndim < 2 or real.numel() < _FEWEST_ELEMENTS:
                given[origin.name] = _widened(real)
                continue
            key = (real.shape, real.dtype, _digest(real)) if len(real) == vocabulary else origin
            if key not in stand_ins:
                stand_in = stand_ins[key] = torch.empty(real.shape, dtype=torch.float32)
                stand_in.view(-1)[0] = math.inf  # which shows in whatever is computed from it
                stand_in.view(-1)[1] = len(stand_ins)
                self._matrices[stand_in.data_ptr()] = stand_in, origin
            given[origin.name] = stand_ins[key]
        return given

    def _loaded(self, tensors: dict[str, Tensor]) -> Any:
        """A config may name kernels on the hub as its implementations, so those are overridden."""
        with self.reading("its weights"):
            model, found = self._class.from_pretrained(
                None,
                config=self.config,
                state_dict=dict(tensors),
                dtype=torch.float32,
                attn_implementation="eager",
                experts_implementation="eager",
                use_kernels=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        if found["mismatched_keys"]:
            name, has, wanted = min(found["mismatched_keys"])
            raise ConfigError(f"{self.place}: {name} is {list(has)}, and config.json makes it {list(wanted)}")
        if found["missing_keys"]:
            raise ConfigError(
                f"{self.place} lacks {min(found['missing_keys'])}, which a {self._class.__name__} needs. If it is no "
                "model for generating, load it and write its file with `kernelgen_client.torch.export`"
            )
        return model


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)


def _digest(tensor: Tensor) -> bytes:
    return hashlib.sha256(tensor.contiguous().view(torch.uint8).numpy().data).digest()
