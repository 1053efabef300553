"""From what a caller passes as a model, and the options that decide its code, to a `Source`."""

import copy
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from kernelgen_client.base_client import BaseClient
from kernelgen_client.errors import ArgumentError, ConfigError
from kernelgen_client.fetching.protocol import name_of
from kernelgen_client.kgm.layout import has_magic
from kernelgen_client.models.dialogue import Ask
from kernelgen_client.models.source import Source
from kernelgen_client.tolerance.choice import PrecisionChoice

Sizes = Mapping[str, int | Mapping[str, int]]
PADDINGS = ("keep", "skip")
CACHE_TYPES = ("f32", "f16", "s8")
PRECISIONS = ("highest", "high", "medium", "low")  # the most accurate first


def _word(option: str, value: object, words: Sequence[str]) -> str | None:
    """Read one of these words, in any letter case, as a config does."""
    word = value.lower() if isinstance(value, str) else None
    if value is not None and word not in words:
        *others, last = (f'"{each}"' for each in words)
        raise ConfigError(f"{option}: expected {', '.join(others)} or {last}, got {value!r:.80}")
    return word


def skips_padding(padding: object) -> bool:
    return _word("padding", padding, PADDINGS) == "skip"


def level_of(precision: object) -> str | None:
    return _word("precision", precision, PRECISIONS)


def _hint(size: object) -> object:
    """A size as a config has it. A mapping is copied, so that the caller cannot change a later build."""
    if isinstance(size, numbers.Number):
        return {"min": size, "max": size}
    return dict(size) if isinstance(size, Mapping) else size


@dataclass(frozen=True)
class BuildOptions:
    """The arguments of `InferenceSession` and `compile_model` that decide a model's code.

    None leaves a graph config or a compiled file its own setting.
    """

    sizes: Sizes | None = None
    weights: str | Mapping[str, Any] | None = None
    outputs: Sequence[str] | None = None
    winograd: bool = True
    padding: str | None = None
    cache: str | None = None
    precision: str | None = None
    mix: Mapping[str, Sequence[int | str]] | None = None
    tolerance: float | None = None
    samples: Any = None  # a list of feeds, once it has been read

    def __post_init__(self) -> None:
        """Refuse a misspelt value before the model is read."""
        skips_padding(self.padding)
        _word("cache", self.cache, CACHE_TYPES)
        level_of(self.precision)
        if self.mix is not None and not isinstance(self.mix, Mapping):
            raise ConfigError(f'mix: expected levels with their nodes, as in {{"low": [3, 7]}}, got {self.mix!r:.80}')
        if self.tolerance is not None:
            self._check_tolerance()
        elif self.samples is not None:
            raise ArgumentError("samples: they are for choosing a precision, so they need a `tolerance`, such as 0.01")

    def _check_tolerance(self) -> None:
        from kernelgen_client.tolerance.samples import read_samples  # zipfile is slow to import

        given = self.tolerance
        if isinstance(given, bool) or not isinstance(given, numbers.Real) or not 0 < float(given) < math.inf:
            raise ArgumentError(f"tolerance: expected a positive number, such as 0.01, got {given!r:.80}")
        if self.precision or self.mix:
            raise ArgumentError("tolerance: it chooses `precision` and `mix`, so give either it or those")
        object.__setattr__(self, "tolerance", float(given))  # the options are frozen
        if self.samples is not None:
            object.__setattr__(self, "samples", read_samples(self.samples))

    @classmethod
    def names(cls) -> list[str]:
        return [each.name for each in fields(cls)]

    @classmethod
    def of(cls, caller: str, arguments: Mapping[str, Any]) -> Self:
        """Read the keyword arguments that the function `caller` does not name itself."""
        if unknown := arguments.keys() - cls.names():
            raise TypeError(f"{caller} has no argument {min(unknown)!r}")
        return cls(**arguments)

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
        if self.cache:
            config["cache"] = self.cache.lower()
        if level := level_of(self.precision):
            config = {name: x for name, x in config.items() if name not in ("precision", "mix")}
            if level != "highest":
                config["precision"] = level
        if self.mix:
            config["mix"] = copy.deepcopy(dict(self.mix))
        return config

    def with_choice(self, choice: PrecisionChoice) -> Self:
        """The options that give the same code with no search."""
        return replace(self, tolerance=None, samples=None, **choice.options)

    def applied_to(self, source: Source, client: BaseClient, targets: Sequence[str] = ()) -> Source:
        """The model with these options. A tolerance is to hold on the `targets`, by default this host's best."""
        if self.tolerance is None:
            return replace(source, config=self.in_config(source.config))
        from kernelgen_client.tolerance.remembering import chosen

        if self.samples is None:
            raise ArgumentError("tolerance: it needs `samples`, a list of typical feeds on which to measure the error")
        exact = replace(self, tolerance=None, samples=None, precision="highest").applied_to(source, client)
        choice = chosen(exact, self.samples, self.tolerance, PRECISIONS, client, targets)
        return replace(self.with_choice(choice).applied_to(source, client), choice=choice)


def source_of(model: Any, ask: Ask, initializers: Mapping[str, Any] | None = None) -> Source:
    """Read a model. A graph config is sent with `ask`, since only the service can give its canonical form."""
    if isinstance(model, Mapping):
        source = Source.of_config(ask(model).manifest["config"], initializers or {})
        return replace(source, name=name_of(model))
    if initializers:
        raise ArgumentError("initializers: they are for a graph config, and an ONNX model has its own")
    if isinstance(model, Source):
        return model
    if has_magic(model):
        raise ConfigError("the model is compiled already, and this needs the ONNX file")
    with needs_onnx():
        from kernelgen_client.onnx.translate import read_model

    return read_model(model)


@contextmanager
def needs_onnx() -> Iterator[None]:
    """Goes round the import of a module that reads ONNX files, which a client that runs compiled ones may not have."""
    try:
        yield
    except ImportError as error:
        raise ConfigError(f"reading an ONNX file needs the client's `onnx` extra: {error}") from None
