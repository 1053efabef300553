"""A model that runs in one native call, behind ONNX Runtime's interface."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from kernelgen_client.base_client import BaseClient
from kernelgen_client.calling.arguments import Array
from kernelgen_client.contract.frames import SPARABLE_OUTPUTS
from kernelgen_client.errors import ArgumentError, ConfigError
from kernelgen_client.fetching.protocol import serialise
from kernelgen_client.fetching.trust import Trust
from kernelgen_client.kgm.index import Index
from kernelgen_client.kgm.layout import is_compiled
from kernelgen_client.kgm.opening import CompiledFile, StoredVariants
from kernelgen_client.models.source import ModelMetadata, NodeArg, Source
from kernelgen_client.models.stream import Stream
from kernelgen_client.models.tensors import type_text
from kernelgen_client.models.variants import BuiltVariants, Variants
from kernelgen_client.onnx.binding import IOBinding, OrtValue
from kernelgen_client.onnx.options import PROVIDER, SessionOptions
from kernelgen_client.onnx.sources import BuildOptions, source_of


class InferenceSession:
    """`model` is an ONNX file's path, its bytes, a ModelProto, a graph config with its weights in `initializers`, or
    the path of a compiled .kgm file, whose weights are checked against their checksums unless `verify` is False.

    `sizes` fixes or bounds named sizes: `{"batch": 1, "length": {"max": 512, "typical": 64}}`. `weights` compresses
    the linear layers: a type such as `"s8"` or `"u4"`, or a dict with more options. `outputs` adds intermediate
    tensors to the outputs. `winograd=False` keeps convolutions to the direct algorithm. With `padding="skip"`,
    positions that the attention mask hides are not computed, and are 0 in the outputs. The default is `"keep"`, or what
    a compiled file or a graph config has. `precision` is `"highest"`, `"high"`, `"medium"` or `"low"`, and `mix` gives
    some nodes other levels. `tolerance` chooses both by the error on `samples`, a list of feeds, and the attribute
    `choice` then has the result. `BuildOptions` lists these arguments.
    """

    def __init__(
        self,
        model: Any = None,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        *,
        client: BaseClient | None = None,
        target: str | None = None,
        initializers: Mapping[str, Any] | None = None,
        verify: bool | None = None,
        path_or_bytes: Any = None,
        disabled_optimizers: Any = None,
        enable_fallback: Any = None,
        read_config_from_model: Any = None,
        **build_options: Any,
    ) -> None:
        options = BuildOptions.of("InferenceSession", build_options)
        if model is None:
            model = path_or_bytes
        self._options = sess_options or SessionOptions()
        threads = self._options.intra_op_num_threads if self._options.intra_op_num_threads > 0 else None
        self.variants: Variants
        self.source: Source | None = None  # a compiled model has none
        described: Source | Index
        if is_compiled(model):
            trust = client.trust if client else Trust.of()
            self.variants = stored = StoredVariants(model, trust, target, threads, verify=verify is not False)
            _check_compiled_with(options, stored.file, initializers)
            described = stored.file.index
            names = described.outputs
        else:
            if verify:
                raise ArgumentError("verify: only a compiled model has checksums")
            if not client:
                client = BaseClient()
                client.expect_request()
            source = source_of(model, lambda config: client.graph(config, target)[0], initializers)
            named = {size for given in source.config["inputs"] for size in given["shape"] or ()}
            overridden = {name: x for name, x in getattr(self._options, "sizes", {}).items() if name in named}
            options = replace(options, sizes=overridden | dict(options.sizes or {}))
            described = self.source = options.applied_to(source, client, _named(target))
            self.variants = BuiltVariants(self.source, client, target, threads)
            names = self.source.config["outputs"]
        self.choice = described.choice  # what `tolerance` chose
        self._declared = described.declared
        self._metadata = described.metadata
        self._outputs: list[str] = names  # a model may list one several times
        self._places = {name: place for place, name in enumerate(names)}

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Array]:
        """Return the named outputs, by default all. The arrays belong to the caller."""
        if not isinstance(input_feed, dict | Mapping):
            raise ArgumentError(f"input_feed: expected a dict of names and arrays, got a {type(input_feed).__name__}")
        if not output_names:
            return self.variants.run(input_feed)
        if isinstance(output_names, str) or not all(
            isinstance(name, str) and name in self._places for name in output_names
        ):
            raise ArgumentError(f"output_names: expected a list of some of {list(self._places)}, got {output_names!r}")
        places = [self._places[name] for name in output_names]
        unwanted = sum(1 << place for place in range(min(len(self._outputs), SPARABLE_OUTPUTS)) if place not in places)
        results = self.variants.run(input_feed, unwanted=unwanted)
        return [results[place] for place in places]

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, OrtValue], run_options: Any = None
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        iobinding.run(self.run)

    def stream(self, state: Mapping[str, str] | None = None) -> Stream:
        """`state` maps outputs to the inputs that they feed in the next call; by default `present*` to `past*`."""
        return Stream(self.variants, self._outputs, state)

    def release(self) -> None:
        """Frees the workspaces that no call is using."""
        for program in self.variants.programs.values():
            program.release()

    def get_inputs(self) -> list[NodeArg]:
        return [self._declared[name] for name in self.variants.inputs if name in self.variants.required]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [self._declared[name] for name in self.variants.inputs if name not in self.variants.required]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs as the model declares them or, where it declares no shape, as they were inferred."""
        built = {x["name"]: x for program in self.variants.programs.values() for x in program.model["outputs"]}

        def described(name: str) -> NodeArg:
            declared = self._declared.get(name, NodeArg(name))
            if declared.shape or name not in built:
                return declared
            shape = [size if isinstance(size, int) else size["name"] for size in built[name]["shape"]]
            return NodeArg(name, type_text(built[name]["dtype"]), shape)

        return list(map(described, self._outputs))

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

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


def _named(target: str | None) -> list[str]:
    return [] if target is None else [str(target).strip().lower()]


def _check_compiled_with(options: BuildOptions, file: CompiledFile, initializers: object) -> None:
    """A file's code is fixed, so a setting may only repeat what it was compiled with."""
    if initializers:
        raise ArgumentError("initializers: they are for a graph config, and a compiled model has its own")
    chosen_for = file.index.choice.tolerance if file.index.choice else "none"
    if options.tolerance not in (None, chosen_for):
        raise ConfigError(f"tolerance: {file.name} was compiled with {chosen_for}; compile it again for another")
    own = file.index.settings | {"outputs": file.index.outputs}
    wanted = options.in_config(own)
    for field in own | wanted:
        if serialise(wanted.get(field)) != serialise(own.get(field)):
            name = "weights" if field == "compress" else field
            raise ConfigError(
                f"{name}: {file.name} was compiled with {own.get(field, 'the default')}; compile it again for another"
            )
