"""Model files: damaged ones, external data, and what of them reaches the service."""

import contextlib
import json
import random
import re

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from kernelgen_client import ConfigError, TrustError
from kernelgen_client.models.tensors import TYPES, dtype_of
from kernelgen_client.onnx.translate import read_model
from support.graphs import Local, Net, assert_close, config_of, floats, session

WEIGHTS, X = floats(20, 30), floats(2, 20)


def linear(seed=0):
    net = Net()
    y = net.MatMul(net.input("x", ["n", 20]), net.constant(floats(20, 30, seed=seed), "w"))
    return net.model(net.Reshape(net.Add(y, np.zeros(30, np.float32) + seed), [0, -1]))


def assert_runs(model):
    assert_close(session(model).run(None, {"x": X}), [X @ WEIGHTS])


def with_external_data(folder, location="weights.bin", **entries):
    model = linear()
    tensor = model.graph.initializer[0]
    (folder / "weights.bin").write_bytes(bytes(7) + tensor.raw_data)
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, "offset": 7, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_a_path_bytes_or_a_proto(tmp_path):
    onnx.save(linear(), path := tmp_path / "model.onnx")
    for given in (path, str(path), path.read_bytes(), linear()):
        assert_runs(given)


def test_a_weight_that_says_that_it_is_not_external():
    """`onnx.load` leaves every weight so that it read from external data."""
    model = linear()
    model.graph.initializer[0].data_location = TensorProto.DEFAULT
    assert_runs(model)


def test_a_file_in_onnx_runtimes_own_layout_says_how_to_save_it():
    net = Net()
    with pytest.raises(ConfigError, match="use the original, or one saved with ORT_ENABLE_EXTENDED"):
        session(net.model(net.ReorderInput(net.input("x", [1, 8, 2, 2]), domain="com.microsoft.nchwc")))


@pytest.mark.parametrize("number", TYPES)
def test_weights_in_their_typed_fields(number):
    values = np.array([0, 1, -2, 100, -(2**40) - 1 if "64" in TYPES[number][0] else 7]).astype(
        dtype_of(TYPES[number][0])
    )
    net = Net()
    net.initializers.append(helper.make_tensor("w", number, [5], values))
    assert not net.initializers[0].raw_data
    assert read_model(net.model("w")).weights["w"].array().tobytes() == values.tobytes()


def test_weights_never_leave_the_caller():
    first, second = (config_of(linear(seed)) for seed in (0, 1))
    assert json.dumps(first) == json.dumps(second)
    assert [x["values"] for x in first["constants"]] == [[0, -1]]


def test_bytes_that_are_all_equal_travel_as_one_number():
    net, same, varied = Net(), np.full((2, 3000), 128, np.uint8), np.arange(3000).astype(np.uint8)
    model = net.model(net.Max(net.constant(same, "same"), net.constant(varied, "varied")))
    assert config_of(model)["constants"] == [{"name": "same", "dtype": "u8", "shape": [2, 3000], "values": [128]}]
    assert_close(session(model).run(None, {}), [np.maximum(same, varied)])


@pytest.mark.parametrize("is_an_input_too", [False, True])
def test_a_service_cannot_ask_for_a_large_weight(is_an_input_too):
    class Asking(Local):
        def plan(self, config):
            assert "w" not in [x.name for x in config.config.constants]
            return {"needs": ["w"]}

    model = linear()
    if is_an_input_too:
        model.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, None))
    with pytest.raises(TrustError, match="values that never leave the caller"):
        session(model, client=Asking())


def test_external_data_behind_links(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshot").mkdir()
    with_external_data(blobs)
    for number, name in enumerate(("model.onnx", "weights.bin")):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / str(number)))
    assert_runs(snapshot / "model.onnx")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../weights.bin"}, "outside the model's folder"),
        ({"location": "sub/../../weights.bin"}, "outside the model's folder"),
        ({"location": "absolute"}, "outside the model's folder"),
        ({"location": "absent.bin"}, "no such file"),
        ({"location": "."}, "no such file"),
        ({"location": "n" * 5000}, "no such file"),
        ({"offset": 8}, "cut short"),
        ({"offset": -1}, "cut short"),
        ({"offset": "9" * 5000}, "cut short"),
        ({"length": 100}, "does not have the 2,400 bytes"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_external_data_that_is_outside_or_cut_short(tmp_path, entries, message):
    (folder := tmp_path / "model").mkdir()
    with_external_data(tmp_path)
    entries = {"location": tmp_path / "weights.bin"} if entries.get("location") == "absolute" else entries
    with pytest.raises(ConfigError, match=message):
        session(with_external_data(folder, **entries))


def test_external_data_needs_a_path(tmp_path):
    with pytest.raises(ConfigError, match="must be given by its path"):
        session(with_external_data(tmp_path).read_bytes())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "not an ONNX model"),
        (b"<html>", "damaged"),
        (b"version https://git-lfs", "Git LFS"),
    ],
)
def test_a_file_that_is_no_model(tmp_path, content, message):
    if content is not None:
        (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        session(tmp_path / "model.onnx")


def test_a_file_that_is_cut_anywhere():
    data = linear().SerializeToString()
    for length in (*range(200), *range(len(data) - 200, len(data))):
        with pytest.raises(ConfigError):
            session(data[:length])


class Planned(Exception):
    """The model was good enough to plan."""


class Planning(Local):
    def plan(self, config):
        super().plan(config)
        raise Planned


def test_damaged_bytes_give_a_plan_or_a_refusal(request):
    net = Net()
    body = Net(prefix="b")
    side = body.graph(body.Add("x", floats(4)))
    y = net.If(net.input("flag", [], bool), then_branch=side, else_branch=side)
    y = net.Pad(net.Softmax(net.Mul(y, net.Constant(value_float=2.0)), axis=0), [0, 1, 0, 1], mode="edge")
    net.input("x", ["n", 4])
    data, rng, refused = net.model(y).SerializeToString(), random.Random(0), 0
    for _ in range(count := 20_000 if request.config.getoption("all") else 300):
        damaged = bytearray(data)
        for _ in range(rng.randint(1, 2)):
            damaged[rng.randrange(len(data))] = rng.choice([0, 1, 127, 255, rng.randrange(32), rng.randrange(256)])
        try:
            with contextlib.suppress(Planned):
                session(damaged, client=Planning())
        except ConfigError:
            refused += 1
    assert count / 2 < refused < count


@pytest.mark.parametrize("dims", [[20, 31], [20, 29], [2**40, 2**40], [2**20, 2**20], [-20, 30]])
@pytest.mark.parametrize("size", [4, 2400])
def test_a_weight_whose_data_does_not_fit_its_shape(dims, size):
    net = Net()
    model = net.model(net.Neg(net.constant(np.zeros(size // 4, np.float32), "w")))
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(ConfigError, match="'w'"):
        session(model)


def test_everything_that_is_unsupported_is_named_at_once():
    net = Net()
    x = net.input("x", [4])
    net.inputs.append(helper.make_tensor_value_info("words", TensorProto.STRING, [1]))
    made_up = net.Imagined(x, name="first")
    outputs = [
        net.Scaler(made_up, domain="own", name="second"),
        net.StringNormalizer("words", name="third"),
    ]
    with pytest.raises(ConfigError) as error:
        session(net.model(*outputs, net.Softmax(x, axis=3, name="fourth"), net.Relu(made_up, name="innocent")))
    assert re.findall(r"'(words|first|second|third|fourth|innocent)'", str(error.value)) == [
        "words", "first", "second", "third", "fourth",
    ]  # fmt: skip


def test_graphs_that_are_nested_too_deeply():
    graph = Net().graph("x")
    for level in range(9):
        net = Net(prefix=f"level{level}")
        graph = net.graph(y := net.If("flag", then_branch=graph, else_branch=Net().graph("x")))
    net.input("x", [1]), net.input("flag", [], bool)
    with pytest.raises(ConfigError, match="nested more than 8 deep"):
        session(net.model(y))


@pytest.mark.parametrize(("levels", "message"), [(1, "itself|ycl"), (40, "more than 50,000 nodes")])
def test_functions_that_never_end_or_multiply(levels, message):
    """Each calls the next twice. One alone calls itself."""
    opsets, functions = [helper.make_opsetid("", 21), helper.make_opsetid("own", 1)], []
    for level in range(levels):
        net = Net()
        op, domain = ("Neg", "") if 0 < level == levels - 1 else (f"F{(level + 1) % levels}", "own")
        y = net.node(op, net.node(op, "x", domain=domain), domain=domain)
        functions.append(helper.make_function("own", f"F{level}", ["x"], [y], net.nodes, opsets))
    net = Net()
    with pytest.raises(ConfigError, match=message):
        session(net.model(net.F0(net.input("x", [1]), domain="own"), functions=functions))
