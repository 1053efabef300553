"""A model that runs in one native call, behind ONNX Runtime's interface."""

import os
from abc import ABCMeta
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from kernelgen_client.base_client import BaseClient
from kernelgen_client.calling.arguments import Array
from kernelgen_client.errors import ArgumentError, ArgumentTypeError, ConfigError
from kernelgen_client.fetching.protocol import serialise
from kernelgen_client.kgm.index import Index
from kernelgen_client.kgm.layout import has_suffix, is_compiled
from kernelgen_client.kgm.opening import CompiledFile, StoredVariants
from kernelgen_client.models.cache_types import own_outputs
from kernelgen_client.models.program import Program
from kernelgen_client.models.source import ModelMetadata, NodeArg, Source
from kernelgen_client.models.state import StateRoles
from kernelgen_client.models.stream import Stream, run_streams
from kernelgen_client.models.tensors import type_text
from kernelgen_client.models.variants import BuiltVariants, Variants
from kernelgen_client.onnx import process
from kernelgen_client.onnx.binding import IOBinding, OrtValue
from kernelgen_client.onnx.calls import Callback, start_call, unless_terminated
from kernelgen_client.onnx.compiled import compile_model, trust_for_compiled
from kernelgen_client.onnx.options import PROVIDER, SessionOptions, config_entry
from kernelgen_client.onnx.profiling import Profile
from kernelgen_client.onnx.reading import check_not_cancelled, read_with_options, refuse_what_needs_onnx, stored_options
from kernelgen_client.onnx.selections import Selections
from kernelgen_client.onnx.sources import BuildOptions

SWITCH = "_kernelgen_switch"  # under `install`: the attribute of ONNX Runtime's session that says who answers for it


class _SessionClass(ABCMeta):
    def __instancecheck__(cls, instance: Any) -> bool:
        """Under `install`, an object of ONNX Runtime's class counts as our session for as long as ours answers."""
        switch = getattr(instance, "__dict__", {}).get(SWITCH)
        return super().__instancecheck__(switch.own if switch else instance)


class InferenceSession(metaclass=_SessionClass):
    """`model` is an ONNX file's path, its bytes, a ModelProto, a graph config with its weights in `initializers`, or
    the path of a compiled .kgm file, whose weights are checked against their checksums unless `verify` is False.
    `compiled_key` is the public key that must have signed such a file. Unlike a client's, it binds no other model.

    `sizes` fixes or bounds named sizes: `{"batch": 1, "length": {"max": 512, "typical": 64}}`. `weights` compresses
    the linear layers: a type such as `"s8"` or `"u4"`, or a dict with more options. `outputs` adds intermediate
    tensors to the outputs. `winograd=False` keeps convolutions to the direct algorithm. With `padding="skip"`,
    positions that the attention mask hides are not computed, and are 0 in the outputs. The default is `"keep"`, or what
    a compiled file or a graph config has. `precision` is `"highest"`, `"high"`, `"medium"` or `"low"`, and `mix` gives
    some nodes other levels. `tolerance` chooses both by the error on `samples`, a list of feeds, and the attribute
    `choice` then has the result. `cache` is the type of a decoder's KV cache: `"f32"`, `"f16"` or `"s8"`.
    `BuildOptions` lists these arguments.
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
        compiled_key: str | Iterable[str] | None = None,
        path_or_bytes: Any = None,
        disabled_optimizers: Any = None,
        enable_fallback: Any = None,
        read_config_from_model: Any = None,
        **build_options: Any,
    ) -> None:
        options = BuildOptions.of("InferenceSession", build_options)
        if model is None:
            model = path_or_bytes
        if sess_options is not None and not hasattr(sess_options, "get_session_config_entry"):
            raise ArgumentTypeError(f"sess_options: expected a SessionOptions, got a {type(sess_options).__name__}")
        if read_config_from_model is None:
            read_config_from_model = os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1"
        self._sess_options = given = sess_options or SessionOptions()
        self._model_path = os.fspath(model) if isinstance(model, str | os.PathLike) else None  # packages read it
        check_not_cancelled(given)
        profile = Profile(given.profile_file_prefix)
        has_own_threads = getattr(given, "use_per_session_threads", True)  # an older ONNX Runtime's options lack it
        threads = given.intra_op_num_threads if has_own_threads else process.shared_threads
        is_profiled = given.enable_profiling
        preparations = _preparations(given)
        self.variants: Variants
        self.source: Source | None = None  # a compiled model has none
        described: Source | Index
        config: Mapping[str, Any]
        if is_compiled(model):
            refuse_what_needs_onnx(given)
            trust = trust_for_compiled(client, compiled_key)
            self.variants = stored = StoredVariants(model, trust, target, _limit(threads), verify=verify is not False)
            _check_compiled_with(options, stored.file, initializers)
            described = stored.file.index
            self.attachments = stored.file.attachments
            config = described.settings | {"outputs": described.outputs}
        else:
            if verify:
                raise ArgumentError("verify: only a compiled model has checksums")
            client = client or default_client()
            source, fixed = read_with_options(model, given, lambda x: client.graph(x, target)[0], initializers)
            if int(read_config_from_model):
                threads = stored_options(source.metadata).get("intra_op_num_threads", threads)
                is_profiled = stored_options(source.metadata).get("enable_profiling", is_profiled)
            options = self._options_for(source, options)
            options = replace(options, sizes=dict(options.sizes or {}) | fixed | dict(build_options.get("sizes") or {}))
            described = self.source = options.applied_to(source, client, _named(target))
            self.variants = BuiltVariants(self.source, client, target, _limit(threads))
            config = self.source.config
            self.attachments = self.source.attachments
            if has_suffix(given.optimized_model_filepath):
                compile_model(self.source, given.optimized_model_filepath, targets=target, client=client)
        check_not_cancelled(given)
        self.choice = described.choice  # what `tolerance` chose
        self._declared = _with_fixed_sizes(described.declared, config.get("sizes", {}))
        self._metadata = described.metadata
        self._outputs: list[str] = config["outputs"]  # a model may list one several times
        self._labels = described.labels.of(self._outputs)
        self._selections = Selections(self._outputs, self._labels)
        for prepare in preparations:
            self.variants.prepare_each(prepare)
        self._run_program: Callable[..., list[Array]] = self.variants.run
        self._profile = profile if is_profiled else None
        if self._profile:
            profile.begin_calls()
            self._run_program = partial(profile.run, self.variants)

    def _options_for(self, source: Source, options: BuildOptions) -> BuildOptions:
        """The options with which to build this model. `install` adds its defaults here."""
        return options

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Array]:
        """Return the named outputs, by default all. The arrays belong to the caller."""
        if run_options is not None:
            return unless_terminated(partial(InferenceSession.run, self, output_names, input_feed), run_options)
        if type(input_feed) is not dict and not isinstance(input_feed, Mapping):
            kind = type(input_feed).__name__
            raise ArgumentTypeError(f"input_feed: expected a dict of names and arrays, got a {kind}")
        places, unwanted, presenters = self._selections.of(output_names) if output_names else self._selections.all
        results = self._run_program(input_feed, unwanted=unwanted)
        for place, present in presenters:
            results[place] = present(results[place])
        return [results[place] for place in places] if places else results

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callback,
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Return at once. Another thread makes the call, and then `callback(outputs, user_data, error or "")`."""
        feeds = dict(input_feed)
        self.variants.check_names(feeds)
        start_call(partial(InferenceSession.run, self, output_names, feeds, run_options), callback, user_data)

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, OrtValue], run_options: Any = None
    ) -> list[OrtValue]:
        return list(map(OrtValue, InferenceSession.run(self, output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        iobinding.run(partial(InferenceSession.run, self, run_options=run_options))

    create_ortvalue_from_shape_and_type = staticmethod(OrtValue.ortvalue_from_shape_and_type)

    def end_profiling(self) -> str:
        """Write the profile, and return its path. That is "" if there is none, or it has been written."""
        return self._profile.end() if self._profile else ""

    def get_profiling_start_time_ns(self) -> int:
        return self._profile.start_time_ns if self._profile else 0

    def stream(self, state: Mapping[str, str] | None = None) -> Stream:
        """`state` maps outputs to the inputs that they feed in the next call; by default a decoder's caches."""
        if self._labels.by_output():
            raise ConfigError("a model whose outputs are texts or maps has no streams")
        return Stream(self.variants, StateRoles(self.variants, self._outputs, state))

    def run_streams(
        self, streams: Sequence[Stream], output_names: Sequence[str] | None, input_feeds: Sequence[Mapping[str, Any]]
    ) -> list[list[Array]]:
        """Gives what each stream's `run` would, in one pass over the weights. If the call fails, no stream changes."""
        return run_streams(self.variants, streams, output_names, input_feeds)

    def release(self) -> None:
        """Frees the workspaces that no call is using."""
        for program in self.variants.programs.values():
            program.release()

    def get_inputs(self) -> list[NodeArg]:
        return [self._declared[name].copy() for name in self.variants.inputs if name in self.variants.required]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [self._declared[name].copy() for name in self.variants.inputs if name not in self.variants.required]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs as the model declares them or, where it declares no shape, as they were inferred."""
        built = {x["name"]: x for program in self.variants.programs.values() for x in own_outputs(program.model)}

        def described(name: str) -> NodeArg:
            declared = self._declared.get(name, NodeArg(name))
            labelled = self._labels.type_of(name)
            if declared.shape or name not in built or name in self._labels.maps:
                return NodeArg(name, labelled or declared.type, list(declared.shape))
            shape = [size if isinstance(size, int) else size["name"] for size in built[name]["shape"]]
            return NodeArg(name, labelled or type_text(built[name]["dtype"]), shape)

        return list(map(described, self._outputs))

    def get_modelmeta(self) -> ModelMetadata:
        return replace(self._metadata, custom_metadata_map=dict(self._metadata.custom_metadata_map))

    def get_session_options(self) -> Any:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """A session always runs on the CPU."""

    def disable_fallback(self) -> None:
        """ONNX Runtime falls back from other providers to the CPU, where a session is already."""

    enable_fallback = disable_fallback

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """Only a GPU captures graphs."""

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """The CPU has none."""

    def get_tuning_results(self) -> list[Any]:
        """ONNX Runtime has none for the CPU. Ours are kept by the service."""
        return []


def default_client() -> BaseClient:
    client = BaseClient()
    client.expect_request()
    return client


def _preparations(options: Any) -> list[Callable[[Program], None]]:
    """What must be done to each of the session's programs before it runs."""
    preparations: list[Callable[[Program], None]] = []
    if config_entry(options, "session.set_denormal_as_zero") == "1":
        preparations.append(Program.flush_subnormals)
    if process.seed is not None:
        preparations.append(partial(Program.fix_seeds, seed=process.seed % 2**59 + 1))
    return preparations


def _limit(threads: int) -> int | None:
    return threads if threads > 0 else None


def _with_fixed_sizes(declared: Mapping[str, NodeArg], sizes: Mapping[str, Any]) -> dict[str, NodeArg]:
    """The descriptions, with a number for each named size whose bounds are equal."""
    fixed: dict[Any, int] = {name: x["max"] for name, x in sizes.items() if "max" in x and x.get("min") == x["max"]}
    return {
        name: replace(value, shape=[fixed.get(size, size) for size in value.shape]) if fixed and value.shape else value
        for name, value in declared.items()
    }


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
