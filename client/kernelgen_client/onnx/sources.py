"""From what a caller passes as a model, and the options that decide its code, to a `Source`."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kernelgen_client.errors import ArgumentError, ConfigError
from kernelgen_client.kgm.layout import has_magic
from kernelgen_client.models.dialogue import Ask
from kernelgen_client.models.source import Source

Sizes = Mapping[str, int | Mapping[str, int]]


def _hint(size: object) -> object:
    """A mapping is copied, so that the caller cannot change a later build."""
    if isinstance(size, numbers.Number):
        return {"min": size, "max": size}
    return dict(size) if isinstance(size, Mapping) else size


@dataclass(frozen=True)
class BuildOptions:
    """As `InferenceSession` describes them."""

    sizes: Sizes | None = None
    weights: str | Mapping[str, Any] | None = None
    outputs: Sequence[str] | None = None
    winograd: bool = True

    def applied_to(self, config: Mapping[str, Any]) -> dict[str, Any]:
        more = [self.outputs] if isinstance(self.outputs, str) else self.outputs or ()
        added = [name for name in dict.fromkeys(more) if name not in config["outputs"]]
        config = {**config, "outputs": [*config["outputs"], *added]}
        if self.sizes:
            config["sizes"] = config.get("sizes", {}) | {name: _hint(x) for name, x in self.sizes.items()}
        if self.weights is not None:
            config["compress"] = dict(self.weights) if isinstance(self.weights, Mapping) else self.weights
        if not self.winograd:
            config["winograd"] = False
        return config

    def of(self, source: Source) -> Source:
        return replace(source, config=self.applied_to(source.config))


def source_of(model: Any, ask: Ask, initializers: Mapping[str, Any] | None = None) -> Source:
    """`ask` is needed for a graph config, which only the service can bring into its canonical form."""
    if isinstance(model, Mapping):
        return Source.of_config(ask(model).manifest["config"], initializers or {})
    if initializers:
        raise ArgumentError("initializers: they are for a graph config, and an ONNX model has its own")
    if isinstance(model, Source):
        return model
    if has_magic(model):
        raise ConfigError("the model is compiled already, and this needs the ONNX file")
    try:
        from kernelgen_client.onnx.translate import read_model
    except ImportError as error:
        raise ConfigError(f"reading an ONNX file needs the client's `onnx` extra: {error}") from None
    return read_model(model)
