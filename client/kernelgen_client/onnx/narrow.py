"""Weights of 4 and 2 bits. A graph has no such types, so each code is widened to an s8 of the same value."""

import math

import numpy as np

from kernelgen_client.models.source import Initializer
from kernelgen_client.onnx.files import ModelFile
from kernelgen_client.onnx.messages import onnx

# By ONNX's number for the type: its bits, and whether it has a sign.
NARROW = {21: (4, False), 22: (4, True), 25: (2, False), 26: (2, True)}
READERS = ("DequantizeLinear", "GatherBlockQuantized")  # whose results follow from the codes' values, not their type


def widened(file: ModelFile, tensor: onnx.TensorProto) -> Initializer:
    bits, is_signed = NARROW[tensor.data_type]
    shape = tuple(tensor.dims)
    size = (math.prod(shape) * bits + 7) // 8
    packed = onnx.TensorProto()  # the same data, as bytes
    packed.CopyFrom(tensor)
    packed.data_type = onnx.TensorProto.UINT8
    packed.dims[:] = [min(size, 2**63 - 1)]
    file.check(packed)

    def write(address: int) -> None:
        data = Initializer("u8", (size, 1), lambda address: file.write(packed, address)).array()
        at_the_top = data << np.arange(8 - bits, -1, -bits, dtype=np.uint8)  # the first code has the lowest bits
        codes = at_the_top.view(np.int8 if is_signed else np.uint8) >> (8 - bits)
        Initializer.of(codes.ravel()[: math.prod(shape)], "s8").write(address)

    return Initializer("s8", shape, write)
