"""Reading an ONNX file without its weights, which stay on disk until each is needed."""

import ctypes
import io
import math
import os
import re
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from kernelgen_client.calling.arguments import Array, address_of
from kernelgen_client.errors import ConfigError, ModelTypeError
from kernelgen_client.fetching.files import absolute
from kernelgen_client.models.tensors import TYPES, dtype_of
from kernelgen_client.models.weight_files import FilePlace, UsersFile
from kernelgen_client.onnx.formats import HEAD, other_format
from kernelgen_client.onnx.messages import onnx
from kernelgen_client.onnx.skimming import HERE, skim

# External data may be used where it lies from this size, or in a file that is so large from a sixteenth of that.
MAPPED_FROM, LARGE_FILE = 16 << 20, 256 << 20
# The field that has a type's values if there is no raw data. All other types are in int32_data, halves as their bits.
_FIELDS = {"f32": "float_data", "f64": "double_data", "s64": "int64_data", "u32": "uint64_data", "u64": "uint64_data"}


def _misfit(tensor: onnx.TensorProto) -> ConfigError:
    return ConfigError(f"the data of {tensor.name!r} does not fit its shape {list(tensor.dims)}")


def _inline_data(tensor: onnx.TensorProto) -> Array:
    if tensor.HasField("raw_data"):
        return np.frombuffer(tensor.raw_data, np.uint8)
    name = TYPES[tensor.data_type][0]
    values = getattr(tensor, _FIELDS.get(name, "int32_data"))
    if name in ("f32", "f64"):
        return np.array(values, dtype_of(name))
    wide = np.array(values, np.uint64 if name in ("u32", "u64") else np.int64)
    return wide.astype(f"u{dtype_of(name).itemsize}")


def _size_in_bytes(tensor: onnx.TensorProto) -> int:
    return math.prod(tensor.dims) * dtype_of(TYPES[tensor.data_type][0]).itemsize


class _Bytes:
    """A model in memory, which is read like its file."""

    def __init__(self, data: bytes | memoryview) -> None:
        self._data = np.frombuffer(data, np.uint8)
        self.size = len(data)

    def read(self, offset: int, size: int, address: int) -> None:
        ctypes.memmove(address, address_of(self._data) + offset, size)


class ModelFile:
    """An ONNX model and the files of its weights. It is given as a path, as bytes or as a ModelProto."""

    def __init__(self, source: Any) -> None:
        self.path = absolute(source) if isinstance(source, str | os.PathLike) else None
        self.name = str(source) if self.path else "the model"
        self._files: dict[str, UsersFile | _Bytes] = {}  # by their locations
        if self.path:
            self._files[HERE] = file = UsersFile(self.path)
            try:
                with open(file.descriptor, "rb", closefd=False) as stream:
                    self.model = self._parse(stream, file.size)
            finally:
                file.check_unchanged()
        elif isinstance(source, onnx.ModelProto | bytes | bytearray | memoryview):
            data = source.SerializeToString() if isinstance(source, onnx.ModelProto) else bytes(source)
            self._files[HERE] = _Bytes(data)
            self.model = self._parse(io.BytesIO(data), len(data))
        else:
            raise ModelTypeError(
                f"a model is a path, bytes, a ModelProto or a graph config, and not a {type(source).__name__}"
            )

    def _parse(self, stream: BinaryIO, size: int) -> onnx.ModelProto:
        head = stream.read(HEAD)
        try:
            model = skim(stream, size)
        except DecodeError as error:
            fault = f"is damaged, or is not an ONNX model: {error}"
        else:
            if model.graph.output:
                return model
            fault = "is not an ONNX model, or has no outputs"
        raise ConfigError(other_format(self.name, head) or f"{self.name} {fault}")

    def add_file(self, location: str, content: memoryview) -> None:
        """External data at this location is read from these bytes."""
        self._files[location] = _Bytes(content)

    def _place(self, tensor: onnx.TensorProto) -> tuple[UsersFile | _Bytes, int]:
        """The file and the offset of external data, checked against its length."""
        entries = {x.key: x.value for x in tensor.external_data}
        what = f"the data of {tensor.name!r}"
        size = _size_in_bytes(tensor)
        location = entries.get("location", "")
        if location not in self._files:
            from kernelgen_client.onnx.locations import locate  # pathlib is slow to import

            self._files[location] = UsersFile(locate(self.path, location, what))
        file = self._files[location]
        offset = entries.get("offset", "0")
        is_inside = re.fullmatch("[0-9]{1,20}", str(offset)) and int(offset) + size <= file.size
        if not is_inside or entries.get("length", str(size)) != str(size):
            raise ConfigError(f"{what} is cut short, or does not have the {size:,} bytes of its shape")
        return file, int(offset)

    def check(self, tensor: onnx.TensorProto) -> None:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            self._place(tensor)
        elif math.prod(tensor.dims) > tensor.ByteSize():  # before any memory is set aside for it
            raise _misfit(tensor)

    def mappable_place(self, tensor: onnx.TensorProto) -> FilePlace | None:
        """Only external data has one. Programs written for ONNX Runtime may overwrite the model's own file."""
        if tensor.data_location != onnx.TensorProto.EXTERNAL or _size_in_bytes(tensor) < MAPPED_FROM // 16:
            return None
        file, offset = self._place(tensor)
        if not isinstance(file, UsersFile) or file is self._files[HERE]:
            return None
        is_large = _size_in_bytes(tensor) >= MAPPED_FROM or file.size >= LARGE_FILE
        is_aligned = offset % dtype_of(TYPES[tensor.data_type][0]).itemsize == 0
        return FilePlace(file, offset) if is_large and is_aligned else None

    def write(self, tensor: onnx.TensorProto, address: int) -> None:
        size = _size_in_bytes(tensor)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            file, offset = self._place(tensor)
            file.read(offset, size, address)
            return
        array = _inline_data(tensor)
        if array.nbytes != size:
            raise _misfit(tensor)
        ctypes.memmove(address, address_of(array), size)
