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
PADDINGS = ("keep", "skip")


def skips_padding(padding: object) -> bool:
    """Read the option `padding`, in any letter case, as a config does."""
    word = padding.lower() if isinstance(padding, str) else None
    if padding is not None and word not in PADDINGS:
        raise ConfigError(f'padding: expected "keep" or "skip", got {padding!r:.80}')
    return word == "skip"


def _hint(size: object) -> object:
    """A size as a config has it. A mapping is copied, so that the caller cannot change a later build."""
    if isinstance(size, numbers.Number):
        return {"min": size, "max": size}
    return dict(size) if isinstance(size, Mapping) else size


@dataclass(frozen=True)
class BuildOptions:
    """The arguments of `InferenceSession` that decide a model's code."""

    sizes: Sizes | None = None
    weights: str | Mapping[str, Any] | None = None
    outputs: Sequence[str] | None = None
    winograd: bool = True
    padding: str | None = None  # None leaves a graph config or a compiled file its own

    def __post_init__(self) -> None:
        skips_padding(self.padding)  # which refuses a misspelt value before the model is read

    def in_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """A copy of the config with these options."""
        more = [self.outputs] if isinstance(self.outputs, str) else self.outputs
        added = [name for name in dict.fromkeys(more or ()) if name not in config["outputs"]]
        config = {**config, "outputs": [*config["outputs"], *added]}
        if self.sizes:
            config["sizes"] = config.get("sizes", {}) | {name: _hint(x) for name, x in self.sizes.items()}
        if self.weights is not None:
            config["compress"] = dict(self.weights) if isinstance(self.weights, Mapping) else self.weights
        if not self.winograd:
            config["winograd"] = False
        if skips_padding(self.padding):
            config["padding"] = "skip"
        elif self.padding:
            config.pop("padding", None)  # so that the request is the default's, which a bundle or a cache may hold
        return config

    def applied_to(self, source: Source) -> Source:
        return replace(source, config=self.in_config(source.config))


def source_of(model: Any, ask: Ask, initializers: Mapping[str, Any] | None = None) -> Source:
    """Read a model. A graph config is sent with `ask`, since only the service can give its canonical form."""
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
