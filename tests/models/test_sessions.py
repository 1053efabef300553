"""A session's interface, and what it does with wrong feeds."""

import os
import signal
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import helper

from kernelgen_client import ArgumentError, ConfigError
from kernelgen_client.onnx import SessionOptions
from support.graphs import Local, Net, assert_close, by_reference, check, floats, run_guarded, session, single
from support.kernels import threads

TABLE = floats(10, 32)


def encoder():
    """An embedding, masked attention and a projection."""
    net = Net()
    ids, mask = net.input("ids", ["batch", "length"], np.int64), net.input("mask", ["batch", "length"])
    (x,) = net.Gather(TABLE, ids, name="embed", outputs=["embedded"])
    scores = net.Add(net.MatMul(x, net.Transpose(x, perm=[0, 2, 1])), net.Unsqueeze(mask, [1]), name="hide")
    net.MatMul(net.MatMul(net.Softmax(scores), x), floats(32, 4), outputs=["y"])
    net.ReduceMean("y", [1], keepdims=0, outputs=["mean"])
    return net.model("y", "mean")


def tokens(batch, length):
    return {"ids": np.random.default_rng(length).integers(0, 10, (batch, length)), "mask": floats(batch, length)}


@pytest.fixture
def own():
    return session(encoder())


def assert_right(own, feeds):
    assert_close(own.run(None, feeds), by_reference(encoder(), feeds))


def test_no_size_causes_a_build():
    own = session(encoder(), client=(client := Local()))
    for batch, length in ((1, 1), (3, 17), (0, 5), (2, 300), (1, 2)):
        assert_right(own, tokens(batch, length))
    assert client.requests == 1


def test_outputs_come_in_the_order_asked_for_and_belong_to_the_caller(own):
    y, mean = own.run(None, tokens(2, 5))
    kept = y.copy()
    assert_close(own.run(["mean", "y"], tokens(2, 5)), [mean, y], 0)
    own.run(None, tokens(2, 5) | {"mask": -floats(2, 5)})
    np.testing.assert_array_equal(y, kept)


def test_outputs_that_are_inputs_weights_or_each_other_are_copies():
    net, feeds = Net(), {"x": floats(70)}
    y = net.Relu(*net.inputs_like(feeds))
    own = session(model := net.model("x", net.constant(floats(80)), y, net.Identity(y)))
    for result in (results := own.run(None, feeds)):
        assert sum(np.shares_memory(result, other) for other in (*results, feeds["x"])) == 1
        result[:] = 0
    assert_close(own.run(None, feeds), by_reference(model, feeds), 0)


def test_descriptions():
    model = encoder()
    helper.set_model_props(model, {"characters": "abc"})
    own = session(model, providers=[("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"])
    assert [(x.name, x.type, x.shape) for x in (*own.get_inputs(), *own.get_outputs())] == [
        ("ids", "tensor(int64)", ["batch", "length"]),
        ("mask", "tensor(float)", ["batch", "length"]),
        ("y", "tensor(float)", ["batch", "length", 4]),
        ("mean", "tensor(float)", ["batch", 4]),
    ]
    assert own.get_modelmeta().custom_metadata_map == {"characters": "abc"}
    assert own.get_providers() == ["CPUExecutionProvider"]


def test_feeds_may_be_lists_views_or_of_another_byte_order(own):
    feeds = tokens(3, 4)
    for ids, mask in (
        (feeds["ids"].tolist(), feeds["mask"].tolist()),
        (feeds["ids"].astype(">i8"), feeds["mask"].T.copy().T),
    ):
        assert_close(own.run(None, {"ids": ids, "mask": mask}), own.run(None, feeds), 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"idz": 0}, "the model has no input 'idz'; the inputs are 'ids', 'mask'"),
        ({"mask": ...}, "the feed lacks 'mask'"),
        ({"mask": None}, "input 'mask': expected float32"),
        ({"mask": np.zeros((2, 3))}, "input 'mask': expected float32, got float64"),
        ({"ids": [[0.5] * 3] * 2}, "not all of its values are int64"),
        ({"ids": [[0], [1, 2]]}, "input 'ids': it is not an array"),
        ({"ids": "text"}, "input 'ids': expected int64"),
        ({"ids": np.arange(3)}, r"expected the shape \[batch, length\], got \[3\]"),
        ({"mask": floats(2, 4)}, "Add 'hide': the sizes 3 and 4 do not broadcast"),
        ({"ids": np.full((2, 3), 10)}, "Gather 'embed': the index 10 is out of range"),
        ({"ids": np.full((2, 3), -11)}, "out of range"),
        ({"ids": np.full((2, 3), -(2**63))}, "out of range"),
    ],
)
def test_a_wrong_feed_is_named_and_does_no_harm(own, change, message):
    programs = list(own.variants.programs.values())
    with pytest.raises(ArgumentError, match=message):
        own.run(None, {name: x for name, x in (tokens(2, 3) | change).items() if x is not ...})
    assert_right(own, tokens(2, 3))
    assert list(own.variants.programs.values()) == programs


@pytest.mark.parametrize(
    ("names", "feeds"), [("y", tokens(1, 1)), (["z"], tokens(1, 1)), ([[]], tokens(1, 1)), (None, [1])]
)
def test_wrong_arguments_of_run(own, names, feeds):
    with pytest.raises(ArgumentError, match="output_names" if names else "input_feed"):
        own.run(names, feeds)


@pytest.mark.parametrize(
    ("make", "good", "bad", "message"),
    [
        (lambda net, x: net.Reshape(x, [-1, 4]), (2, 6), (3, 5), "a reshape must keep the number of elements"),
        (lambda net, x: net.MatMul(x, floats(6, 2)), (2, 6), (2, 5), "inner sizes .* 5 is not 6"),
        (lambda net, x: net.Concat(x, floats(1, 6), axis=0), (2, 6), (2, 7), "differ along axis 1"),
        (lambda net, x: net.Squeeze(x, [0]), (1, 6), (2, 6), "only an axis of size 1"),
        (lambda net, x: net.Gather(x, np.int64(2)), (3, 6), (2, 6), "index 2 is out of range for an axis of 2"),
        (lambda net, x: net.ArgMax(x), (1, 6), (0, 6), "an empty axis"),
        (lambda net, x: net.TopK(x, [3], outputs=2)[0], (2, 3), (2, 2), "it takes 3 elements of 2"),
        (lambda net, x: net.MaxPool(net.Unsqueeze(x, [0]), kernel_shape=[4]), (2, 4), (2, 3), "does not fit"),
    ],
)
def test_a_broken_size_relation(make, good, bad, message):
    net = Net()
    model = net.model(make(net, net.input("x", ["a", "b"])))
    check(model, {"x": floats(*good)})
    with pytest.raises(ArgumentError, match=message):
        run_guarded(model, [{"x": floats(*bad)}])


@pytest.mark.parametrize("op", ["GatherElements", "GatherND", "ScatterElements", "ScatterND"])
def test_an_index_out_of_range_touches_no_memory(op):
    feeds = {"x": floats(5, 2), "i": np.zeros((19, 2), np.int64)}
    updates = {"ScatterElements": [floats(19, 2)], "ScatterND": [floats(19)]}.get(op, [])
    for index in (5, -6, 2**40, 2**63 - 1):
        feeds["i"][-1, 0] = index
        with pytest.raises(ArgumentError, match=f"the index {index} is out of range"):
            run_guarded(single(op, feeds, *updates), [feeds], at_end=index > 0)


@pytest.mark.parametrize("op", ["ConstantOfShape", "Expand", "Tile"])
def test_sizes_that_no_memory_can_hold(op):
    net = Net()
    shape = net.input("shape", [2], np.int64)
    own = session(net.model(net.node(op, *[np.ones((1, 1), "f")] * (op != "ConstantOfShape"), shape)))
    for sizes in ([2**30, 2**30], [2**62, 2**62], [2**63 - 1, 1], [2**25, 2**25], [-2, 3]):
        with pytest.raises((MemoryError, ArgumentError), match=r"memory|too large|negative"):
            own.run(None, {"shape": sizes})
    assert own.run(None, {"shape": [2, 3]})[0].shape == (2, 3)


def test_an_empty_input_whose_other_sizes_no_memory_can_hold():
    net = Net()
    own = session(net.model(net.ReduceSum(net.input("x", ["a", "b", "c"]), [0])))
    with pytest.raises(MemoryError):
        own.run(None, {"x": np.empty((0, 2**30, 2**29), np.float32)})


def test_sizes_are_fixed_or_bounded_by_name():
    options = SessionOptions()
    options.add_free_dimension_override_by_name("batch", 2)
    own = session(encoder(), options, sizes={"length": {"max": 8, "typical": 4}})
    assert_right(own, tokens(2, 8))
    with pytest.raises(ArgumentError, match="length is 9, and must be from 0 to 8"):
        own.run(None, tokens(2, 9))
    with pytest.raises(ArgumentError, match=r"expected the shape \[2, length\]"):
        own.run(None, tokens(1, 4))
    with pytest.raises(ConfigError, match="'width' is no size of an input; the named sizes are: 'batch', 'length'"):
        session(encoder(), sizes={"width": 3})


def test_an_override_of_a_size_that_the_model_lacks_is_ignored_as_in_onnx_runtime():
    options = SessionOptions()
    options.add_free_dimension_override_by_name("width", 2)
    assert_right(session(encoder(), options), tokens(1, 3))


def test_intermediate_tensors_as_outputs():
    feeds = tokens(2, 3)
    np.testing.assert_array_equal(
        session(encoder(), outputs=["embedded"]).run(["embedded"], feeds)[0], TABLE[feeds["ids"]]
    )
    with pytest.raises(ConfigError, match="nothing defines 'absent'"):
        session(encoder(), outputs=["absent"])


def test_a_value_or_a_rank_that_decides_the_code_is_built_for_once():
    net, client = Net(), Local()
    model = net.model(net.ReduceSum(net.input("x", None), net.input("axes", [1], np.int64)))
    own = session(model, client=client)
    all_feeds = [
        {"x": floats(*shape), "axes": np.array([axis])} for shape, axis in (((2, 3), 0), ((2, 3), 1), ((4,), 0))
    ]
    counts = []
    for feeds in all_feeds * 2:
        assert_close(own.run(None, feeds), by_reference(model, feeds))
        counts.append(client.requests)
    assert counts[2] == counts[-1]
    with pytest.raises(ArgumentError, match="there is no axis 7"):
        own.run(None, {"x": floats(2), "axes": np.array([7])})


def test_an_initializer_that_is_also_an_input_may_be_fed():
    net = Net()
    own = session(net.model(net.Add(net.input("x", [3]), net.constant(floats(3), net.input("w", [3])))))
    assert [[x.name for x in each] for each in (own.get_inputs(), own.get_overridable_initializers())] == [["x"], ["w"]]
    x = floats(3, seed=1)
    assert_close(
        [own.run(None, feeds)[0] for feeds in ({"x": x}, {"x": x, "w": x}, {"x": x})],
        [x + floats(3), 2 * x, x + floats(3)],
    )


def test_odd_names():
    net = Net()
    x = net.input('in put\n"é\0', ["a*b (名)", "a*b (名) "])
    (y,) = net.Relu(x, name="'\\\n" + "n" * 3000, outputs=["%0"])
    model = net.model(*net.Reshape(y, [3, 2], name="\x1b[0m{}", outputs=["../😀"]))
    check(model, {x: floats(2, 3)})
    with pytest.raises(ArgumentError, match=r"Reshape '\\x1b\[0m\{\}'"):
        session(model).run(None, {x: floats(2, 2)})


def test_bits_do_not_depend_on_the_threads_or_on_other_callers(own):
    all_feeds = [tokens(2, length) for length in (400, 3, 257, 64)] * 4
    with threads(1):
        alone = [own.run(None, feeds) for feeds in all_feeds]
    with threads(3), ThreadPoolExecutor(4) as pool:
        for results, expected in zip(pool.map(lambda feeds: own.run(None, feeds), all_feeds), alone, strict=True):
            assert_close(results, expected, 0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_session_survives_fork(own):
    with threads(2):
        expected = own.run(None, feeds := tokens(4, 400))
        if not (child := os.fork()):
            try:
                signal.alarm(20)
                os._exit(int(not np.array_equal(own.run(None, feeds)[0], expected[0])))
            finally:
                os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_memory_follows_the_largest_call_and_can_be_released(own):
    tracemalloc.start()
    try:
        own.run(None, tokens(4, 300))
        largest = tracemalloc.get_traced_memory()[0]
        for length in range(1, 300):
            own.run(None, tokens(1, length))
        later = tracemalloc.get_traced_memory()[0]
        own.release()
        released = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    workspace = 4 * 300 * 32 * 4
    assert later < largest + workspace / 2 and released < later - workspace
    assert_right(own, tokens(2, 3))


def test_a_stream_hands_each_present_to_its_past():
    net = Net()
    past, x = net.input("past_key_values.0.key", ["batch", "past", 2]), net.input("x", ["batch", "new", 2])
    (present,) = net.Concat(past, x, axis=1, outputs=["present.0.key"])
    stream = session(net.model(net.ReduceSum(present, [1]), present)).stream()
    x = floats(3, 6, 2)
    for start, stop in ((0, 4), (4, 5), (5, 6)):
        with pytest.raises(ArgumentError):
            stream.run(None, {"x": floats(3, 1, 5)})
        assert_close(stream.run(None, {"x": x[:, start:stop]}), [x[:, :stop].sum(1, keepdims=True)])
    stream.reset()
    assert_close(stream.run([present], {"x": x[:2, :1]}), [x[:2, :1]])


def test_streams_with_named_state_start_at_zero_and_are_independent():
    net = Net()
    (following,) = net.Add(
        net.input("state", [2, "batch"]), net.Transpose(net.input("x", ["batch", 2])), outputs=["stateN"]
    )
    own, x = session(net.model(net.Neg(following), following)), floats(3, 2)
    first, second = own.stream({"stateN": "state"}), own.stream({"stateN": "state"})
    assert_close([each.run(None, {"x": x})[0] for each in (first, first, second)], [-x.T, -2 * x.T, -x.T])
    for pairs in (None, {"state": "stateN"}):
        with pytest.raises(ArgumentError, match="state: expected a dict"):
            own.stream(pairs)


def test_a_config_is_a_model_too():
    config = {
        "op": "graph", "opset": 17, "inputs": [{"name": "x", "shape": ["n", 3]}], "outputs": ["y"],
        "weights": [{"name": "w", "shape": [3]}], "nodes": [{"op": "Mul", "inputs": ["x", "w"], "outputs": ["y"]}],
    }  # fmt: skip
    assert_close(
        session(config, initializers={"w": floats(3)}).run(None, {"x": floats(2, 3)}), [floats(2, 3) * floats(3)]
    )
    for initializers, message in (({}, "'w' is missing"), ({"w": floats(4)}, r"'w' has the shape \[4\]")):
        with pytest.raises(ArgumentError, match=message):
            session(config, initializers=initializers)


def repeating():
    """A session that has made a call of two rows, and the list of the calls that then take the long way."""
    net = Net()
    x, y = net.input("x", ["rows", 3]), net.input("y", ["rows", 3])
    own = session(net.model(net.Add(x, y, outputs=["sum"])[0], net.ArgMax(x, axis=1, outputs=["best"])[0]))
    feeds = {"x": floats(2, 3), "y": floats(2, 3, seed=1)}
    own.run(None, feeds)
    program, long_calls = own.variants.program(feeds), []
    run = program.run
    program.run = lambda *arguments: long_calls.append(arguments) or run(*arguments)
    return own, feeds, long_calls


def test_a_call_like_the_last_takes_the_short_way_and_leaks_nothing():
    own, feeds, long_calls = repeating()
    watched = feeds["x"], feeds["x"].dtype, None
    first = own.run(None, feeds)
    counts = list(map(sys.getrefcount, watched))
    for _ in range(1000):
        assert own.run(["best"], feeds | {"x": -feeds["x"]})[0].tolist() == feeds["x"].argmin(1)[:, None].tolist()
    assert not long_calls and np.allclose(list(map(sys.getrefcount, watched)), counts, 0, 100)
    assert_close(first, [feeds["x"] + feeds["y"], feeds["x"].argmax(1)[:, None]])
    result = weakref.ref(first.pop())
    assert result() is None


def test_other_sizes_and_strided_arrays_take_the_short_way():
    own, first, long_calls = repeating()
    for rows in (5000, 0, 1, 7):
        x, y = floats(3, rows).T, floats(rows, 3)
        assert_close(own.run(["sum"], {"x": x, "y": y}), [x + y])
    assert not long_calls
    assert_close(own.run(["sum"], first | {"x": first["x"].tolist()}), [first["x"] + first["y"]])


def test_a_size_beyond_its_bounds_is_refused_after_a_right_call():
    net = Net()
    own = session(net.model(net.Neg(net.input("x", ["rows"]))), sizes={"rows": {"max": 4}})
    for rows in (2, 4):
        own.run(None, {"x": floats(rows)})
    with pytest.raises(ArgumentError, match="rows is 5, and must be from 0 to 4"):
        own.run(None, {"x": floats(5)})


@pytest.mark.parametrize(
    "x",
    [
        floats(2, 3).astype(">f4"),
        floats(2, 3).tolist(),
        np.frombuffer(b"\0" + floats(2, 3).tobytes(), np.float32, offset=1).reshape(2, 3),
        np.ma.array(floats(2, 3)),
    ],
)
def test_a_feed_that_must_be_copied_takes_the_long_way(x):
    own, feeds, long_calls = repeating()
    assert_close(own.run(["sum"], feeds | {"x": x}), [np.array(x, np.float32) + feeds["y"]])
    assert len(long_calls) == 1


@pytest.mark.parametrize(
    "change", [{"x": floats(3, 3)}, {"x": floats(2, 4)}, {"x": floats(2, 3, 1)}, {"x": np.zeros((2, 3), "i")}, {"z": 0}]
)
def test_a_wrong_feed_after_a_right_one_is_refused(change):
    own, feeds, _ = repeating()
    with pytest.raises(ArgumentError):
        own.run(None, feeds | change)
    with pytest.raises(ArgumentError, match="has no input 'z'"):
        own.run(None, {"x": feeds["x"], "z": feeds["y"]})
    assert_close(own.run(["sum"], feeds), [feeds["x"] + feeds["y"]])
