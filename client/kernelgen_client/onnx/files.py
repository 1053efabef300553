"""Reading an ONNX file without its weights, which stay on disk until each is needed."""

import ctypes
import math
import mmap
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from kernelgen_client.calling.arguments import Array, address_of
from kernelgen_client.errors import ConfigError
from kernelgen_client.models.tensors import TYPES, dtype_of
from kernelgen_client.onnx.messages import onnx

_RAW_DATA = (7, 5, 9)  # the numbers of the fields: a model's graph, its initializers, and their raw data
_LEFT_FROM = 1024  # bytes
_HERE = "\0"  # as the location of external data: the model's own file
_LFS_POINTER = b"version https://git-lfs"
# The field that has a type's values if there is no raw data. All other types are in int32_data, halves as their bits.
_FIELDS = {"f32": "float_data", "f64": "double_data", "s64": "int64_data", "u32": "uint64_data", "u64": "uint64_data"}


def _varint(data: Any, place: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value, place = value | (data[place] & 127) << shift, place + 1
        if data[place - 1] < 128:
            return value, place
    raise DecodeError("a number is too long")


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _encoded(number >> 7)


def _skimmed(data: Any, place: int, end: int, path: tuple[int, ...]) -> Iterator[bytes]:
    """A message's bytes, with each large field at the end of the path turned into a reference to its place."""
    copied, reference = place, b""
    while place < end:
        key, start = _varint(data, place)
        length, start = _varint(data, start) if key & 7 in (0, 2) else ({1: 8, 5: 4}[key & 7], start)
        stop = start + length * (key & 7 != 0)
        if stop > end:
            raise DecodeError("it is cut short")
        if key == path[0] << 3 | 2 and length >= _LEFT_FROM:
            yield bytes(data[copied:place])
            if path[1:]:
                inner = b"".join(_skimmed(data, start, stop, path[1:]))
                yield _encoded(key) + _encoded(len(inner)) + inner
            else:
                entries = {"location": _HERE, "offset": str(start), "length": str(length)}
                external = [onnx.StringStringEntryProto(key=name, value=value) for name, value in entries.items()]
                reference = onnx.TensorProto(external_data=external, data_location="EXTERNAL").SerializeToString()
            copied = stop
        place = stop
    yield bytes(data[copied:end])
    yield reference  # last, so that it overrides a `data_location` that the file spells out


def _misfit(tensor: onnx.TensorProto) -> ConfigError:
    return ConfigError(f"the data of {tensor.name!r} does not fit its shape {list(tensor.dims)}")


def _inline_data(tensor: onnx.TensorProto) -> Array:
    if tensor.HasField("raw_data"):
        return np.frombuffer(tensor.raw_data, np.uint8)
    dtype = dtype_of(name := TYPES[tensor.data_type][0])
    if name in ("f32", "f64"):
        return np.array(getattr(tensor, _FIELDS[name]), dtype)
    values = np.array(
        getattr(tensor, _FIELDS.get(name, "int32_data")), np.uint64 if name in ("u32", "u64") else np.int64
    )
    return values.astype(f"u{dtype.itemsize}")


class ModelFile:
    """A path, bytes or a ModelProto. A file stays open, so that replacing it does not disturb a later build."""

    def __init__(self, source: Any) -> None:
        self.path = Path(source).absolute() if isinstance(source, str | os.PathLike) else None
        self.name, self._files = str(source) if self.path else "the model", dict[str, BinaryIO]()
        self._bytes = bytes(source) if isinstance(source, bytes | bytearray | memoryview) else b""
        if isinstance(source, onnx.ModelProto):
            self._bytes = source.SerializeToString()
        elif not (self.path or isinstance(source, bytes | bytearray | memoryview)):
            raise ConfigError(
                f"a model is a path, bytes, a ModelProto or a graph config, and not a {type(source).__name__}"
            )
        with ExitStack() as stack:
            data: Any = self._bytes
            if self.path and os.fstat((file := self._open(_HERE, self.path)).fileno()).st_size:
                data = stack.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            self.model = self._parse(data)

    def __del__(self) -> None:
        for file in self._files.values():
            file.close()

    def _open(self, location: str, path: Path) -> BinaryIO:
        try:
            return self._files.setdefault(location, path.open("rb", buffering=0))
        except OSError as error:
            raise ConfigError(f"{path}: {error.strerror}") from None

    def _parse(self, data: Any) -> onnx.ModelProto:
        if data[: len(_LFS_POINTER)] == _LFS_POINTER:
            raise ConfigError(f"{self.name} is a Git LFS pointer, and not the model itself; run `git lfs pull`")
        try:
            model = onnx.ModelProto.FromString(b"".join(_skimmed(data, 0, len(data), _RAW_DATA)))
        except (DecodeError, IndexError, KeyError) as error:
            cause = f": {error}" if isinstance(error, DecodeError) else ""
            raise ConfigError(f"{self.name} is damaged, or is not an ONNX model{cause}") from None
        if not model.graph.output:
            raise ConfigError(f"{self.name} is not an ONNX model, or has no outputs")
        return model

    def _place(self, tensor: onnx.TensorProto, size: int) -> tuple[BinaryIO | None, int]:
        """The file and the offset of external data, checked against its length. None stands for the model's bytes."""
        entries, what = {x.key: x.value for x in tensor.external_data}, f"the data of {tensor.name!r}"
        location, offset, length = (
            entries.get("location", ""),
            entries.get("offset", "0"),
            entries.get("length", str(size)),
        )
        if location != _HERE and location not in self._files:
            # By name alone: the file may be a link to anywhere, as in the Hugging Face cache.
            if (
                not isinstance(location, str)
                or "\0" in location
                or os.path.isabs(location)
                or ".." in Path(os.path.normpath(location)).parts
            ):
                raise ConfigError(f"{what} is at {location!r}, outside the model's folder")
            if not self.path:
                raise ConfigError(f"{what} is in {location!r}, so the model must be given by its path")
            if not os.path.isfile(self.path.parent / location):
                raise ConfigError(f"{what} is in {location!r}, and there is no such file beside the model")
            self._open(location, self.path.parent / location)
        file = self._files.get(location)
        available = os.fstat(file.fileno()).st_size if file else len(self._bytes)
        if not (re.fullmatch("[0-9]{1,20}", str(offset)) and length == str(size) and int(offset) + size <= available):
            raise ConfigError(f"{what} is cut short, or does not have the {size:,} bytes of its shape")
        return file, int(offset)

    def check(self, tensor: onnx.TensorProto) -> None:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            self._place(tensor, math.prod(tensor.dims) * dtype_of(TYPES[tensor.data_type][0]).itemsize)
        elif math.prod(tensor.dims) > tensor.ByteSize():  # before any memory is set aside for it
            raise _misfit(tensor)

    def write(self, tensor: onnx.TensorProto, address: int) -> None:
        dtype = dtype_of(TYPES[tensor.data_type][0])
        size = math.prod(tensor.dims) * dtype.itemsize
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            if (array := _inline_data(tensor)).nbytes != size:
                raise _misfit(tensor)
            ctypes.memmove(address, address_of(array), size)
            return
        file, offset = self._place(tensor, size)
        room = memoryview((ctypes.c_char * size).from_address(address)).cast("B")
        if not file:
            room[:] = memoryview(self._bytes)[offset : offset + size]
        while file and room:
            if not (count := os.preadv(file.fileno(), [room], offset)):
                raise ConfigError(f"the data of {tensor.name!r} is cut short")
            room, offset = room[count:], offset + count
