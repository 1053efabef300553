"""Puts into an ONNX model the tensors, files and sizes that its `SessionOptions` supply."""

import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from kernelgen_client.errors import ConfigError
from kernelgen_client.fetching.files import absolute
from kernelgen_client.models.tensors import TYPES, dtype_of
from kernelgen_client.onnx.binding import array_of
from kernelgen_client.onnx.files import ModelFile
from kernelgen_client.onnx.foreign import open_unswitched, set_meanwhile
from kernelgen_client.onnx.messages import onnx
from kernelgen_client.onnx.options import Additions, config_entry

DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def graphs_in(holder: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.GraphProto]:
    """The graphs inside its nodes, at any depth."""
    for attribute in (attribute for node in holder.node for attribute in node.attribute):
        for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield graph
            yield from graphs_in(graph)


def _initializers(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [tensor for graph in (model.graph, *graphs_in(model.graph)) for tensor in graph.initializer]


def _free_axes(model: onnx.ModelProto) -> list[onnx.TensorShapeProto.Dimension]:
    axes = (axis for given in model.graph.input for axis in given.type.tensor_type.shape.dim)
    return [axis for axis in axes if not axis.HasField("dim_value") or axis.dim_value < 0]


def supply(file: ModelFile, options: Any, additions: Additions) -> None:
    if not file.path and (folder := config_entry(options, DATA_FOLDER)):
        file.path = absolute(os.path.join(folder, "model.onnx"))  # only its folder matters
    for location, content in additions.files.items():
        file.add_file(location, content)
    tensors = _initializers(file.model)
    if absent := additions.external_names - {tensor.name for tensor in tensors}:
        raise ConfigError(f"add_external_initializers: the model has no initializer {min(absent)!r}")
    for tensor in tensors:
        if tensor.name in additions.tensors:
            _replace(file, tensor, additions.tensors[tensor.name])
    for axis in _free_axes(file.model):
        if (size := additions.denoted_sizes.get(axis.denotation.lower())) is None:
            continue
        if axis.dim_param:
            _fix_everywhere(file.model, axis.dim_param, size)
        else:
            axis.dim_value = size


def _fix_everywhere(model: onnx.ModelProto, name: str, size: int) -> None:
    for value in (*model.graph.input, *model.graph.output):
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param == name:
                axis.dim_value = size


def _replace(file: ModelFile, tensor: onnx.TensorProto, value: Any) -> None:
    array = np.require(array_of(value), requirements="C")
    if tensor.data_type not in TYPES or dtype_of(TYPES[tensor.data_type][0]) != array.dtype:
        own = onnx.TensorProto.DataType.Name(tensor.data_type).lower()
        raise ConfigError(f"the initializer {tensor.name!r} has the type {own}, and the options give {array.dtype}")
    location = f"\0{tensor.name}"  # no file has such a name
    file.add_file(location, array.reshape(-1).view(np.uint8).data)
    place = onnx.StringStringEntryProto(key="location", value=location)
    tensor.CopyFrom(
        onnx.TensorProto(
            name=tensor.name,
            data_type=tensor.data_type,
            dims=array.shape,
            data_location="EXTERNAL",
            external_data=[place],
        )
    )


def revealed_additions(options: Any, model: onnx.ModelProto) -> Additions:
    """Finds what ONNX Runtime's own options hold for this model, by having it open a small one with the same names.

    That has an input for each free size, and its outputs are the initializers, which are empty unless replaced.
    """
    axes = _free_axes(model)
    tensors = {tensor.name: tensor.data_type for tensor in _initializers(model)}
    probe = onnx.ModelProto(ir_version=8, opset_import=[onnx.OperatorSetIdProto(version=17)])
    probe.graph.name = "probe"
    for number, axis in enumerate(axes):
        given = probe.graph.input.add(name=f"free size {number}").type.tensor_type
        given.elem_type = onnx.TensorProto.BOOL
        given.shape.dim.add(dim_param=axis.dim_param or None, denotation=axis.denotation or None)
    for name, dtype in (tensors or {"nothing": onnx.TensorProto.FLOAT}).items():
        probe.graph.initializer.add(name=name, data_type=dtype, dims=[0])
        probe.graph.output.add(name=name).type.tensor_type.elem_type = dtype

    runtime = sys.modules["onnxruntime"]
    session = _open_without_writing(runtime, probe, options)
    found = Additions()
    feeds = {}
    for axis, given in zip(axes, session.get_inputs(), strict=True):
        size = given.shape[0] if isinstance(given.shape[0], int) else None
        feeds[given.name] = runtime.OrtValue.ortvalue_from_numpy(np.empty(size or 0, bool))
        if size is not None and axis.dim_param:
            found.add_free_dimension_override_by_name(axis.dim_param, size)
        elif size is not None:
            found.add_free_dimension_override_by_denotation(axis.denotation, size)
    for name, value in zip(tensors, session.run_with_ort_values(None, feeds), strict=False):
        if value.shape() != [0]:
            found.add_initializer(name, value)
    return found


def _open_without_writing(runtime: Any, probe: onnx.ModelProto, options: Any) -> Any:
    quiet = {"enable_profiling": False, "optimized_model_filepath": "", "log_severity_level": 4}
    try:
        with set_meanwhile(options, quiet):
            return open_unswitched(runtime.InferenceSession, probe.SerializeToString(), options)
    except Exception as error:
        raise ConfigError(
            "sess_options: they hold something that only ONNX Runtime can read, such as external initializers. Use "
            f"kernelgen's SessionOptions, or call `install` before making them: {error}"
        ) from None
