"""Compiles a Transformers decoder or encoder-decoder to one file. docs/transformers.md describes that file.

`checkpoint` loads the model without its matrices, and `attention` and `calls` make it a function of tensors for
`torch.export`. `assembly` makes one graph of the traces, and `attachments` collects the tokenizer and the settings.
"""

import os
from dataclasses import replace
from typing import Any

from kernelgen_client.errors import ConfigError
from kernelgen_client.fetching.files import StrPath
from kernelgen_client.kgm.compiling import check_path, shipping_targets
from kernelgen_client.models.source import ModelMetadata, Source
from kernelgen_client.onnx import compile_model
from kernelgen_client.onnx.sources import BuildOptions
from kernelgen_client.tolerance.choice import PrecisionChoice

__all__ = ["compile_pretrained"]


def compile_pretrained(model: StrPath, path: StrPath, **options: Any) -> PrecisionChoice | None:
    """Writes a .kgm file for a Transformers folder, or a name on the hub. The options are those of `compile_model`."""
    check_path(path)  # tracing is slow, so mistakes in the arguments are found first
    shipping_targets(options.get("targets"))
    BuildOptions(**{name: x for name, x in options.items() if name in BuildOptions.names()})
    return compile_model(read_pretrained(model), path, **options)


def read_pretrained(model: StrPath) -> Source:
    """Traces the model. Its matrices stay in their files until they are packed."""
    try:
        from kernelgen_client.hub.assembly import source_of_checkpoint
        from kernelgen_client.hub.attachments import attachments_of
        from kernelgen_client.hub.checkpoint import Checkpoint
        from kernelgen_client.hub.lengths import context_length, fix_rotary_angles
    except ModuleNotFoundError as error:
        raise ConfigError(f"compiling a Transformers model needs the `transformers` extra: {error}") from None

    checkpoint = Checkpoint(os.fspath(model))
    attachments = attachments_of(checkpoint)
    limit = fix_rotary_angles(checkpoint.model)
    length = limit or context_length(checkpoint.config)
    metadata = ModelMetadata({"context_length": str(length)} if length else {}, graph_name=checkpoint.config.model_type)
    name = os.path.basename(os.path.abspath(model))
    return replace(source_of_checkpoint(checkpoint, limit), attachments=attachments, metadata=metadata, name=name)
