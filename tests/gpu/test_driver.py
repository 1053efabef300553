"""The client's use of the CUDA driver, against the mock one."""

import contextlib
import ctypes
import gc
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from kernelgen import reference
from kernelgen.config import parse
from kernelgen_client import ArgumentError, Client, LoadError, kernel
from kernelgen_client.cuda import driver
from support import gpu
from support.gpu import DeviceArray

pytestmark = pytest.mark.usefixtures("mock_driver")

CONFIG = {
    "op": "matmul", "m": None, "n": 24, "k": 16, "bias": "f32",
    "src": {"dtype": "bf16", "scale": "tensor"}, "weights": {"dtype": "bf16", "const": True, "strided": True},
    "dst": {"strided": True}, "post_ops": [{"op": "add", "arg": "residual"}],
}  # fmt: skip


def example(m=5):
    return reference.example(parse(CONFIG), m=m)


def assert_right(arguments, dst):
    assert reference.mismatch(parse(CONFIG), arguments, {"dst": dst}) is None


def count(name):
    return gpu.variable(f"mock_{name}").value


@pytest.fixture
def matmul():
    """Whatever a test takes from the driver is given back."""
    gc.collect()
    before = count("allocations"), count("modules")
    yield gpu.load(CONFIG, "sm_80")
    gc.collect()
    assert count("allocations") == before[0]
    assert count("modules") <= before[1] + 2  # pytest still holds this test's kernel, loaded on each device at most


def test_numpy_arrays_are_copied_at_every_call(matmul):
    arguments, room = example(), np.zeros((5, 30), np.float32)
    assert_right(arguments, matmul(**arguments | {"src": np.asfortranarray(arguments["src"])}))
    weights = gpu.spaced(arguments["weights"], 7)
    call = matmul.bind(**arguments | {"weights": weights}, dst=room[:, :24])
    weights[:] = 0
    arguments["residual"] += 1
    assert_right(arguments, call())
    assert not room[:, 24:].any()


def test_device_arrays_are_used_in_place_without_waiting(matmul):
    arguments = example()
    placed = {name: DeviceArray(np.array(value), device=1) for name, value in arguments.items()}
    placed["weights"] = DeviceArray(arguments["weights"][::-1].copy()[::-1], device=1)
    call = matmul.bind(**placed, dst=placed["residual"])
    placed["weights"]._like[:] = 0
    placed["weights"].upload()
    before = count("syncs"), count("allocations")
    assert call() is placed["residual"]
    assert (count("syncs"), count("allocations"), count("last_device")) == (*before, 1)
    assert_right(arguments, placed["residual"].download())


def test_the_launch_suits_the_size(matmul):
    for m, blocks in [(32, 2), (33, 1), (128 * 95, 190), (128 * 95 + 1, 96)]:
        arguments = example(m)
        assert_right(arguments, matmul(**arguments))
        assert count("last_blocks") == blocks
    launches = count("launches")
    assert matmul(**example(0)).shape == (0, 24)
    assert count("launches") == launches


def _imitation(package, monkeypatch, stream):
    """The few names of PyTorch or CuPy that the client uses."""
    current = [0]

    @contextlib.contextmanager
    def on_device(ordinal):
        current.append(ordinal)
        yield
        current.pop()

    class Tensor(DeviceArray):
        __module__ = package

        def __dlpack__(self, stream=None):
            if self.device != current[-1]:
                raise BufferError("Can't export tensors on a different CUDA device index")
            return super().__dlpack__(stream)

        def copy(self, order="C"):
            return Tensor(np.ascontiguousarray(self._like), self.device)

        contiguous = copy
        is_cuda, is_nested, requires_grad, layout = True, False, False, None
        shape = property(lambda self: self._like.shape)
        strides = property(lambda self: self._like.strides)
        dtype = property(lambda self: self._like.dtype)
        data = property(lambda self: SimpleNamespace(ptr=self._address, device_id=self.device))

        def data_ptr(self):
            return self._address

        def stride(self):
            return self.strides

        def get_device(self):
            return self.device

        def is_neg(self):
            return False

    def empty(shape, dtype, device=None):
        return Tensor(np.empty(shape, dtype), current[-1] if device is None else device)

    streams = {"current_stream": lambda device: stream, "get_current_stream": lambda: stream}
    devices = SimpleNamespace(Device=on_device, device=on_device, is_initialized=lambda: True, **streams)
    types = {"Tensor": Tensor, "ndarray": Tensor, "nn": SimpleNamespace(Parameter=Tensor), "float32": np.float32}
    monkeypatch.setitem(sys.modules, package, SimpleNamespace(cuda=devices, empty=empty, strided=None, **types))
    return Tensor


@pytest.mark.parametrize("package", ["torch", "cupy"])
def test_a_librarys_stream_is_used_and_its_kind_of_array_returned(package, matmul, monkeypatch):
    stream, arguments = SimpleNamespace(cuda_stream=0x5000, ptr=0x5000), example()
    tensor = _imitation(package, monkeypatch, stream)
    src, syncs = tensor(np.asfortranarray(arguments["src"]), device=1), count("syncs")
    dst = matmul(**arguments | {"src": src, "src_scale": float(arguments["src_scale"])})
    assert (count("last_stream"), src.streams, count("syncs")) == (0x5000, [0x5000], syncs)
    assert_right(arguments, dst.download())

    call = matmul.bind(**{name: tensor(np.array(value), 1) for name, value in arguments.items()}, dst=dst)
    stream.cuda_stream = stream.ptr = 0
    call()
    assert count("last_stream") == 1
    with pytest.raises(ArgumentError, match="dst: already bound"):
        call(dst=dst)


@pytest.mark.parametrize("package", ["torch", "cupy"])
@pytest.mark.parametrize("gives_dst", [False, True])
def test_arrays_that_lie_as_before_are_not_checked_again(package, gives_dst, matmul, monkeypatch):
    stream, arguments = SimpleNamespace(cuda_stream=0x5000, ptr=0x5000), example()
    tensor = _imitation(package, monkeypatch, stream)
    layer = matmul.bind(weights=arguments["weights"])
    placed = {name: tensor(np.array(value)) for name, value in arguments.items() if name != "weights"}
    if gives_dst:
        placed["dst"] = tensor(np.empty((5, 24), np.float32))
    kept = layer(**placed)
    assert_right(arguments, kept.download())
    assert layer(**placed) is kept if gives_dst else layer(**placed) is not kept

    reused = weakref.ref(kept)  # as from an allocator's cache
    sys.modules[package].empty = lambda *args, **kwargs: reused()
    placed["src"].streams.clear()
    placed["residual"]._like[:] = arguments["residual"] = arguments["residual"] + 1
    placed["residual"].upload()
    stream.cuda_stream = stream.ptr = 0x6000
    assert_right(arguments, layer(**placed).download())
    assert (count("last_stream"), placed["src"].streams) == (0x6000, [])

    placed["src"]._like = placed["src"]._like.reshape(10, 8)
    with pytest.raises(ArgumentError, match=r"^src: expected the shape"):
        layer(**placed)


def test_every_array_is_exported_for_the_stream_of_the_launch(matmul, monkeypatch):
    torch, cupy = (
        _imitation(package, monkeypatch, SimpleNamespace(cuda_stream=stream, ptr=stream))
        for package, stream in (("torch", 0x5000), ("cupy", 0x6000))
    )
    arguments = example()
    src, bias, residual = torch(arguments["src"]), DeviceArray(arguments["bias"]), cupy(arguments["residual"])
    placed = {"src": src, "bias": bias, "residual": residual, "src_scale": torch(np.array(arguments["src_scale"]))}
    dst = matmul(**arguments | placed)
    assert (count("last_stream"), bias.streams, residual.streams) == (0x5000, [0x5000], [0x5000])

    layer = matmul.bind(weights=arguments["weights"], **placed)
    for call in (layer, layer.bind(dst=dst)):
        bias.streams.clear()
        residual.streams.clear()
        assert_right(arguments, call().download())
        assert (count("last_stream"), bias.streams, residual.streams) == (0x5000, [0x5000], [0x5000])

    syncs = count("syncs")
    matmul(**arguments | placed | {"residual": cupy(np.asfortranarray(arguments["residual"]))})
    assert count("syncs") == syncs + 1  # before CuPy gets back the memory of its copy


def test_a_virtual_gpu_without_memory_pools(monkeypatch):
    gc.collect()
    monkeypatch.setattr(driver, "_driver", driver.Driver)
    monkeypatch.setattr(gpu.variable("mock_pools"), "value", 0)
    arguments, before = example(), count("allocations")
    layer = gpu.load(CONFIG, "sm_80").bind(weights=arguments["weights"])
    assert_right(arguments, layer(**{name: value for name, value in arguments.items() if name != "weights"}))
    del layer
    assert count("allocations") == before


@pytest.mark.parametrize("package", ["torch", "cupy"])
def test_nothing_breaks_a_graphs_capture(package, matmul, monkeypatch):
    tensor, arguments = _imitation(package, monkeypatch, SimpleNamespace(cuda_stream=0x5000, ptr=0x5000)), example()
    placed = {name: tensor(np.array(value)) for name, value in arguments.items() if name != "weights"}
    placed["dst"] = tensor(np.empty((5, 24), np.float32))
    layer, garbage = (matmul.bind(weights=arguments["weights"]) for _ in range(2))
    before = count("allocations"), count("broken_captures")
    with monkeypatch.context() as capture:
        capture.setattr(gpu.variable("mock_captured_stream", ctypes.c_long), "value", 0x5000)
        del garbage
        layer(**placed)
        with pytest.raises(ArgumentError, match=r"^src_scale: is on the host, and a CUDA graph"):
            layer(**placed | {"src_scale": 1.0})
        with pytest.raises(ArgumentError, match=r"^weights: .*before a CUDA graph"):
            matmul.bind(weights=arguments["weights"])
        assert (count("allocations"), count("broken_captures")) == before
    assert_right(arguments, layer(**placed).download())
    assert count("allocations") == before[0] - 1


def test_refusals_come_before_any_launch(matmul):
    arguments, launches = example(), count("launches")
    src, residual = DeviceArray(arguments["src"]), DeviceArray(arguments["residual"])
    changes = {
        "dst: missing": {"src": src},
        "residual: is on GPU 1, and src on GPU 0": {"src": src, "residual": DeviceArray(arguments["residual"], 1)},
        "src: is on GPU 5": {"src": DeviceArray(arguments["src"], 5)},
        "src: expected the type bfloat16, got float32": {"src": residual},
        "src: .* not C-contiguous": {"src": DeviceArray(np.asfortranarray(arguments["src"]))},
    }
    for message, change in changes.items():
        with pytest.raises(ArgumentError, match=f"^{message}"):
            matmul(**arguments | change)
    assert count("launches") == launches


def test_running_out_of_device_memory(matmul):
    gpu.variable("mock_fail_after").value = 2
    with pytest.raises(MemoryError, match="cuMemAllocAsync"):
        matmul(**example())


def test_a_module_goes_with_its_kernel():
    gc.collect()
    before, loaded = count("modules"), gpu.load(CONFIG, "sm_80")
    loaded(**example())
    assert count("modules") == before + 1
    del loaded
    assert count("modules") == before


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("init_status", 100, "no CUDA-capable device"),
        ("version", 11040, "needs a driver for CUDA 11.8; this one has 11.4"),
        ("capabilities", 75, "compute capability 9.0 or later; found 7.5, 8.0"),
        ("devices", 0, "found no device"),
    ],
)
def test_hosts_that_cannot_run_the_target(name, value, message, monkeypatch):
    monkeypatch.setattr(driver, "_driver", driver.Driver)
    monkeypatch.setattr(gpu.variable(f"mock_{name}"), "value", value)
    with pytest.raises(LoadError, match=message):
        kernel.load(gpu.build(gpu.recipe(CONFIG, "sm_80")).manifest | {"target": "sm_90"}, b"", None)


def test_hoppers_own_target_runs_on_no_later_gpu(monkeypatch):
    monkeypatch.setattr(driver, "_driver", driver.Driver)
    monkeypatch.setattr(gpu.variable("mock_capabilities"), "value", 100)
    assert list(driver.devices_for("sm_90")) == [0]
    with pytest.raises(LoadError, match=r"compute capability exactly 9\.0; found 10\.0, 8\.0"):
        driver.devices_for("sm_90a")


@pytest.mark.parametrize(("library", "message"), [("libcuda.so.none", "there is none"), ("libc.so.6", "older than")])
def test_no_driver(library, message, monkeypatch):
    monkeypatch.setattr(driver, "LIBRARY", library)
    with pytest.raises(LoadError, match=message):
        gpu.load(CONFIG, "sm_80")


def test_through_the_service(tmp_path):
    config = CONFIG | {"m": 5}
    gpu.install(gpu.recipe(config, "sm_90"))
    loaded, arguments = Client(cache_dir=tmp_path).kernel(config, target="sm_90"), example()
    assert (loaded.target, loaded.manifest["calling_convention"]) == ("sm_90", "ptx")
    assert_right(arguments, loaded(**arguments))
