"""IO binding and OrtValue: the same program gives the same results on ONNX Runtime."""

import numpy as np
import pytest

import kernelgen_client.onnx as ours
from kernelgen_client import ArgumentError
from support import needs
from support.graphs import Net, floats, session


def model():
    net = Net()
    x = net.input("x", ["n", 3])
    return net.model(*net.Neg(x, outputs=["y"]), *net.Abs(x, outputs=["z"]))


def program(runtime, own):
    x, room, binding = floats(2, 3), np.zeros((2, 3), np.float32), own.io_binding()
    value = runtime.OrtValue.ortvalue_from_numpy(x)
    yield value.shape(), value.data_type(), value.element_type(), value.device_name(), value.data_ptr() == x.ctypes.data
    yield own.run(["y"], {"x": value})
    yield [each.numpy() for each in own.run_with_ort_values(["z", "y"], {"x": value})]

    binding.bind_cpu_input("x", x)
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, np.float32, room.shape, room.ctypes.data)
    own.run_with_iobinding(binding)
    binding.synchronize_outputs()
    yield binding.copy_outputs_to_cpu(), room.copy()

    binding.clear_binding_inputs()
    binding.clear_binding_outputs()
    result = runtime.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32)
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", result)
    value.update_inplace(floats(2, 3, seed=1))
    own.run_with_iobinding(binding)
    yield result.numpy().copy(), binding.get_outputs()[0].numpy().copy()

    binding.bind_input("x", "cpu", 0, 1, room.shape, room.ctypes.data)
    own.run_with_iobinding(binding)
    yield result.numpy().copy()


def test_a_program_for_onnx_runtime():
    peer = needs.module("onnxruntime")
    expected = list(program(peer, peer.InferenceSession(model().SerializeToString())))
    np.testing.assert_equal(list(program(ours, session(model()))), expected)


def test_mistakes_are_named_and_write_nothing():
    own, room = session(model()), ours.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32)
    (binding := own.io_binding()).bind_cpu_input("x", floats(2, 3))
    with pytest.raises(ArgumentError, match="no output is bound"):
        own.run_with_iobinding(binding)
    binding.bind_ortvalue_output("y", room)
    binding.bind_ortvalue_output("z", ours.OrtValue.ortvalue_from_numpy(floats(1, 3)))
    with pytest.raises(ArgumentError, match=r"'z' is float32\[1, 3\], and cannot take float32\[2, 3\]"):
        own.run_with_iobinding(binding)
    assert not room.numpy().any()
    with pytest.raises(ArgumentError, match="not on 'cuda'"):
        binding.bind_output("y", "cuda")
    with pytest.raises(ArgumentError, match="needs an element_type, a shape and an address"):
        binding.bind_input("x", "cpu", 0, np.float32, [2, 3], 0)
