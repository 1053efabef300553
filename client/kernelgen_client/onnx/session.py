"""A model that runs in one native call, behind ONNX Runtime's interface."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from kernelgen_client.calling.arguments import Array
from kernelgen_client.client import Client
from kernelgen_client.errors import ArgumentError, ConfigError
from kernelgen_client.models.source import ModelMetadata, NodeArg, Source
from kernelgen_client.models.stream import Stream
from kernelgen_client.models.tensors import type_text
from kernelgen_client.models.variants import Variants
from kernelgen_client.onnx.options import PROVIDER, SessionOptions

BUILD_TIMEOUT = 900.0  # of the client that a session makes for itself


class InferenceSession:
    """`model` is an ONNX file's path, its bytes, a ModelProto, or a graph config with its weights in `initializers`.

    `sizes` fixes or bounds named sizes: `{"batch": 1, "length": {"max": 512, "typical": 64}}`. `weights` compresses
    the linear layers: a type such as `"s8"` or `"u4"`, or a dict with more options. `outputs` adds intermediate
    tensors to the outputs. `winograd=False` keeps convolutions to the direct algorithm.
    """

    def __init__(
        self,
        model: Any = None,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        *,
        client: Client | None = None,
        target: str | None = None,
        sizes: Mapping[str, int | Mapping[str, int]] | None = None,
        weights: str | Mapping[str, Any] | None = None,
        outputs: Sequence[str] | None = None,
        winograd: bool = True,
        initializers: Mapping[str, Any] | None = None,
        path_or_bytes: Any = None,
        **ignored: Any,
    ) -> None:
        for name in ignored.keys() - {"disabled_optimizers", "enable_fallback", "read_config_from_model"}:
            raise TypeError(f"InferenceSession has no argument {name!r}")
        self._options, client = sess_options or SessionOptions(), client or Client(timeout=BUILD_TIMEOUT)
        self._source = source = _source(path_or_bytes if model is None else model, client, target, initializers or {})
        config = source.config
        named = {size for given in config["inputs"] for size in given["shape"] or ()}
        sizes = {
            **{name: x for name, x in getattr(self._options, "sizes", {}).items() if name in named},
            **(sizes or {}),
        }
        config["outputs"] = list(
            dict.fromkeys([*config["outputs"], *([outputs] if isinstance(outputs, str) else outputs or ())])
        )
        hints = {name: {"min": x, "max": x} if isinstance(x, numbers.Number) else x for name, x in sizes.items()}
        if hints:
            config["sizes"] = config.get("sizes", {}) | hints
        if weights is not None:
            config["compress"] = dict(weights) if isinstance(weights, Mapping) else weights
        if not winograd:
            config["winograd"] = False
        self._places = {name: place for place, name in enumerate(config["outputs"])}
        self.variants = Variants(source, client, target, max(self._options.intra_op_num_threads, 0) or None)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Array]:
        """The outputs of these names, or all. They belong to the caller."""
        if not isinstance(input_feed, dict | Mapping):
            raise ArgumentError(f"input_feed: expected a dict of names and arrays, got a {type(input_feed).__name__}")
        if not output_names:
            return self.variants.run(input_feed)
        if isinstance(output_names, str) or not all(
            isinstance(name, str) and name in self._places for name in output_names
        ):
            raise ArgumentError(f"output_names: expected a list of some of {list(self._places)}, got {output_names!r}")
        results = self.variants.run(input_feed)
        return [results[self._places[name]] for name in output_names]

    def stream(self, state: Mapping[str, str] | None = None) -> Stream:
        """`state` maps outputs to the inputs that they feed in the next call; by default `present*` to `past*`."""
        return Stream(self.variants, list(self._places), state)

    def release(self) -> None:
        """Frees the workspaces that no call is using."""
        for program in self.variants.programs.values():
            program.release()

    def get_inputs(self) -> list[NodeArg]:
        return [self._source.declared[name] for name in self.variants.inputs if name in self.variants.required]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [self._source.declared[name] for name in self.variants.inputs if name not in self.variants.required]

    def get_outputs(self) -> list[NodeArg]:
        """As the model declares them or, where it does not, as they were worked out."""
        built = {x["name"]: x for program in self.variants.programs.values() for x in program.model["outputs"]}

        def described(name: str) -> NodeArg:
            if (declared := self._source.declared.get(name, NodeArg(name))).shape or name not in built:
                return declared
            shape = [size if isinstance(size, int) else size["name"] for size in built[name]["shape"]]
            return NodeArg(name, type_text(built[name]["dtype"]), shape)

        return list(map(described, self._places))

    def get_modelmeta(self) -> ModelMetadata:
        return self._source.metadata

    def get_session_options(self) -> Any:
        return self._options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """A session always runs on the CPU."""

    def __reduce__(self) -> Any:
        raise TypeError("a session cannot be pickled or copied; pass the model's path, and make another from the cache")


def _source(model: Any, client: Client, target: str | None, initializers: Mapping[str, Any]) -> Source:
    if isinstance(model, Mapping):
        return Source.of_config(client.graph(model, target)[0].manifest["config"], initializers)
    if initializers:
        raise ArgumentError("initializers: they are for a graph config, and an ONNX model has its own")
    try:
        from kernelgen_client.onnx.translate import read_model
    except ImportError as error:
        raise ConfigError(f"reading an ONNX file needs the client's `onnx` extra: {error}") from None
    return read_model(model)
