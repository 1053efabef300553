"""The ONNX file that `optimized_model_filepath` asks for. Our optimisations are code, so its graph is the model's."""

import math
import os
from contextlib import ExitStack
from functools import partial
from typing import Any

from kernelgen_client.errors import ConfigError
from kernelgen_client.fetching.files import replacing
from kernelgen_client.models.source import Initializer
from kernelgen_client.models.tensors import TYPES, dtype_of
from kernelgen_client.onnx.files import ModelFile
from kernelgen_client.onnx.messages import onnx
from kernelgen_client.onnx.narrow import NARROW
from kernelgen_client.onnx.options import config_entry
from kernelgen_client.onnx.supplied import graphs_in

_FORMAT = "session.save_model_format"
_DATA_FILE = "session.optimized_model_external_initializers_file_name"
_LEAST_EXTERNAL = "session.optimized_model_external_initializers_min_size_in_bytes"
_LARGEST_MESSAGE = 2**31 - 1


def _external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    graphs = [model.graph, *(graph for holder in (model.graph, *model.functions) for graph in graphs_in(holder))]
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    tensors += [x.t for holder in (*graphs, *model.functions) for node in holder.node for x in node.attribute]
    return [tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL]


def _size(tensor: onnx.TensorProto) -> int:
    if tensor.data_type in NARROW:
        return (math.prod(tensor.dims) * NARROW[tensor.data_type][0] + 7) // 8
    if tensor.data_type not in TYPES:
        raise ConfigError(f"the tensor {tensor.name!r} has a type that is not supported")
    return int(math.prod(tensor.dims)) * dtype_of(TYPES[tensor.data_type][0]).itemsize


def _content(file: ModelFile, tensor: onnx.TensorProto) -> bytes:
    as_bytes = onnx.TensorProto()
    as_bytes.CopyFrom(tensor)
    as_bytes.data_type = onnx.TensorProto.UINT8
    as_bytes.dims[:] = [_size(tensor)]
    file.check(as_bytes)
    return Initializer("u8", (_size(tensor),), partial(file.write, as_bytes)).array().tobytes()


def save_onnx(file: ModelFile, options: Any) -> None:
    """Writes the model with the weights that the session has: inside it, or in the one file that the options name."""
    path = os.fspath(options.optimized_model_filepath)
    if (config_entry(options, _FORMAT) or path.rpartition(".")[2]).upper() == "ORT":
        raise ConfigError(
            "optimized_model_filepath: only ONNX Runtime writes its own format; name a .onnx or .kgm file"
        )
    model = onnx.ModelProto()
    model.CopyFrom(file.model)
    tensors = _external_tensors(model)
    location = config_entry(options, _DATA_FILE)
    least = int(config_entry(options, _LEAST_EXTERNAL) or 1024)
    if not location and model.ByteSize() + sum(map(_size, tensors)) > _LARGEST_MESSAGE:
        raise ConfigError(f"optimized_model_filepath: a model of over 2 GB needs the config entry {_DATA_FILE}")
    try:
        with ExitStack() as files:
            saved = files.enter_context(replacing(path, 0o644))
            data_path = os.path.join(os.path.dirname(path), location)
            data = files.enter_context(replacing(data_path, 0o644)) if location else None
            for tensor in tensors:
                content = _content(file, tensor)
                del tensor.external_data[:]
                if data and len(content) >= least:
                    for key, value in {"location": location, "offset": data.tell(), "length": len(content)}.items():
                        tensor.external_data.add(key=key, value=str(value))
                    data.write(content)
                else:
                    tensor.data_location = onnx.TensorProto.DEFAULT
                    tensor.raw_data = content
            saved.write(model.SerializeToString())
    except OSError as error:
        raise ConfigError(f"optimized_model_filepath: cannot write {path}: {error.strerror}") from None
