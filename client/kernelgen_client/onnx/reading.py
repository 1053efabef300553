"""Reading a session's model as its `SessionOptions` ask."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kernelgen_client.errors import ConfigError, TerminatedError
from kernelgen_client.kgm.layout import has_suffix
from kernelgen_client.models.dialogue import Ask
from kernelgen_client.models.source import ModelMetadata, Source
from kernelgen_client.onnx.foreign import additions_of
from kernelgen_client.onnx.options import Additions
from kernelgen_client.onnx.sources import needs_onnx, source_of


def read_with_options(
    model: Any, options: Any, ask: Ask, initializers: Mapping[str, Any] | None
) -> tuple[Source, dict[str, int]]:
    """Returns the model, and those of its named sizes that the options fix."""
    additions = additions_of(options)
    if isinstance(model, Mapping | Source):
        refuse_what_needs_onnx(options, may_compile=True)
        source = source_of(model, ask, initializers)
    else:
        with needs_onnx():
            from kernelgen_client.onnx.files import ModelFile
            from kernelgen_client.onnx.saving import save_onnx
            from kernelgen_client.onnx.supplied import revealed_additions, supply

        file = ModelFile(model)
        additions = additions or revealed_additions(options, file.model)
        supply(file, options, additions)
        if options.optimized_model_filepath and not has_suffix(options.optimized_model_filepath):
            save_onnx(file, options)
        source = source_of(file, ask, initializers)
        if additions.tensors or additions.files:
            source = replace(source, is_borrowed=True)
    sizes = (additions or Additions()).sizes
    return source, {name: size for name, size in sizes.items() if name in size_names(source)}


def size_names(source: Source) -> set[str]:
    return {size for given in source.config["inputs"] for size in given["shape"] or () if isinstance(size, str)}


def refuse_what_needs_onnx(options: Any, *, may_compile: bool = False) -> None:
    """Checks the options of a session whose model is compiled, or is a graph config."""
    additions = additions_of(options)
    if additions and (additions.tensors or additions.files):
        raise ConfigError("sess_options: only an ONNX model takes initializers or external data from them")
    path = options.optimized_model_filepath
    if path and not (may_compile and has_suffix(path)):
        raise ConfigError(f"optimized_model_filepath: {path} can be written only from an ONNX model")


def check_not_cancelled(options: Any) -> None:
    additions = additions_of(options)
    if additions and additions.is_cancelled:
        raise TerminatedError("the session was not opened, since its load cancellation flag is set")


def stored_options(metadata: ModelMetadata) -> Mapping[str, Any]:
    """The session options that a model holds in its metadata, for `read_config_from_model`."""
    try:
        return dict(json.loads(metadata.custom_metadata_map.get("ort_config", "{}")).get("session_options", {}))
    except (ValueError, TypeError, AttributeError) as error:
        raise ConfigError(f"the model's ort_config is not a JSON object of options: {error}") from None
