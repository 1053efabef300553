"""Parses an ONNX model, and leaves its large initializers where they are in the file."""

from collections.abc import Iterator
from typing import BinaryIO

from google.protobuf.message import DecodeError

from kernelgen_client.onnx.messages import onnx

HERE = "\0"  # as the location of external data: the model's own file
_RAW_DATA = (7, 5, 9)  # the numbers of the fields: a model's graph, its initializers, and their raw data
_LEFT_FROM = 1024  # bytes
_VARINT, _DELIMITED = 0, 2  # protobuf's wire types
_FIXED_SIZES = {1: 8, 5: 4}  # the bytes of the other wire types


def _varint(stream: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)
        if not byte:
            raise DecodeError("it is cut short")
        value |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return value
    raise DecodeError("a number is too long")


def _encoded(number: int) -> bytes:
    if number < 128:
        return bytes([number])
    return bytes([number & 127 | 128]) + _encoded(number >> 7)


def _field(stream: BinaryIO) -> tuple[int, int]:
    """The next field's key, and the number of its bytes that are still to be read."""
    key = _varint(stream)
    number, kind = divmod(key, 8)
    if not number or kind not in (_VARINT, _DELIMITED, *_FIXED_SIZES):
        raise DecodeError("it has an invalid field")
    if kind in _FIXED_SIZES:
        return key, _FIXED_SIZES[kind]
    value = _varint(stream)
    return key, (value if kind == _DELIMITED else 0)


def _between(stream: BinaryIO, start: int, stop: int) -> bytes:
    stream.seek(start)
    return stream.read(stop - start)


def _skimmed(stream: BinaryIO, place: int, end: int, path: tuple[int, ...]) -> Iterator[bytes]:
    """A message's bytes, with each large field at the end of the path turned into a reference to its place."""
    copied = place
    reference = b""
    while place < end:
        stream.seek(place)
        key, length = _field(stream)
        start = stream.tell()
        stop = start + length
        if stop > end:
            raise DecodeError("it is cut short")
        if key == path[0] << 3 | _DELIMITED and length >= _LEFT_FROM:
            yield _between(stream, copied, place)
            if path[1:]:
                inner = b"".join(_skimmed(stream, start, stop, path[1:]))
                yield _encoded(key) + _encoded(len(inner)) + inner
            else:
                entries = {"location": HERE, "offset": str(start), "length": str(length)}
                external = [onnx.StringStringEntryProto(key=name, value=value) for name, value in entries.items()]
                reference = onnx.TensorProto(external_data=external, data_location="EXTERNAL").SerializeToString()
            copied = stop
        place = stop
    yield _between(stream, copied, end)
    yield reference  # last, so that it overrides a `data_location` that the file spells out


def skim(stream: BinaryIO, size: int) -> onnx.ModelProto:
    """Parse a model, or raise DecodeError. It is not mapped, as truncating a mapped file kills the process."""
    return onnx.ModelProto.FromString(b"".join(_skimmed(stream, 0, size, _RAW_DATA)))
