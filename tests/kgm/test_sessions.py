"""A session from a compiled file does what one from the ONNX model does."""

import gc
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from kernelgen_client import ArgumentError, ConfigError
from kernelgen_client.onnx import SessionOptions
from support.compiled import SIGNER, compiled, opened
from support.graphs import Net, floats, session, single, thorough
from support.random_graphs import random_graph
from support.services import isolated, python, unprivileged  # noqa: F401

ALONE = """
import sys
from kernelgen_client.onnx import InferenceSession
(y,) = InferenceSession(sys.argv[1]).run(None, {"ids": [[1, 2]]})
heavy = "onnx google httpx tqdm ml_dtypes zipfile tempfile subprocess socket concurrent kernelgen kernelgen_service"
print(y.shape, [name for name in heavy.split() if name in sys.modules])
"""
FEEDS = {"ids": np.array([[5, 69, 0], [1, 1, 2]])}


def network():
    net = Net()
    rows = net.node("Gather", floats(70, 64), net.input("ids", ["batch", "length"], np.int64), outputs=["rows"])[0]
    model = net.model(net.Relu(net.MatMul(rows, floats(64, 48))), producer_name="tests", model_version=3)
    helper.set_model_props(model, {"labels": "ä\n b"})
    return model


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return compiled(network(), tmp_path_factory.mktemp("model") / "m.kgm")


def bits(results):
    return [(x.dtype, x.shape, x.tobytes()) for x in results]


def test_bits_and_descriptions_are_the_sessions(path):
    own, other, options = opened(path), session(network()), SessionOptions()
    options.intra_op_num_threads = 3
    for feeds in (FEEDS, {"ids": np.zeros((0, 4), np.int64)}, {"ids": np.arange(70)[None]}):
        assert (
            bits(own.run(None, feeds)) == bits(other.run(None, feeds)) == bits(opened(path, options).run(None, feeds))
        )
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers", "get_modelmeta"):
        assert getattr(own, method)() == getattr(other, method)()
    assert own.get_modelmeta().custom_metadata_map == {"labels": "ä\n b"}
    for feeds, message in (({"ids": [[70]]}, "Gather #0: the index 70"), ({}, "lacks"), ({"ids": [1]}, "shape")):
        with pytest.raises(ArgumentError, match=message):
            own.run(None, feeds)


def test_it_needs_nothing_but_the_client(path, tmp_path):
    tmp_path.chmod(0o500)
    settings = {"KERNELGEN_PUBLIC_KEY": SIGNER.public_key, "KERNELGEN_CACHE_DIR": tmp_path / "cache"}
    assert python(ALONE, path, prefix=unprivileged(), **settings) == "(1, 2, 48) []"
    assert not list(tmp_path.iterdir())


def test_weights_are_mapped_read_only_for_as_long_as_the_session_lives(tmp_path):
    def mappings():
        return [line.split()[1] for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path) in line]

    gc.disable()
    try:
        own = opened(compiled(network(), tmp_path / "m.kgm"))
        own.run(None, FEEDS)
        assert mappings() == ["r--p"]
        del own
        assert mappings() == []
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_and_forks_share_it(path):
    own = opened(path)
    expected = bits(own.run(None, FEEDS))
    with ThreadPoolExecutor(4) as pool:
        assert all(bits(x) == expected for x in pool.map(lambda _: own.run(None, FEEDS), range(40)))
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(bits(own.run(None, FEEDS)) != expected))
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_settings_are_fixed_when_it_is_compiled(path, tmp_path):
    settings = {"weights": "s8", "outputs": ["rows"], "sizes": {"batch": 2, "length": {"max": 9}}}
    other = compiled(network(), tmp_path / "m.kgm", **settings)
    expected = bits(session(network(), **settings).run(None, FEEDS))
    assert bits(opened(other).run(None, FEEDS)) == bits(opened(other, **settings).run(None, FEEDS)) == expected
    assert expected[0] != bits(opened(path).run(None, FEEDS))[0]
    with pytest.raises(ArgumentError, match="length is 10"):
        opened(other).run(None, {"ids": np.zeros((2, 10), np.int64)})
    for name, value in (settings | {"winograd": False}).items():
        with pytest.raises(ConfigError, match=f"{name}: .* was compiled with"):
            opened(path, **{name: value})
    with pytest.raises(ArgumentError, match="only a compiled model"):
        session(network(), verify=True)


def test_a_stream_keeps_its_cache(tmp_path):
    net = Net()
    new = net.Mul(net.input("x", [1, "length", 70]), floats(70))
    present = net.node("Concat", net.input("past", [1, "before", 70]), new, axis=1, outputs=["present"])[0]
    model = net.model(net.ReduceSum(present, [1]), present)
    own, other = opened(compiled(model, tmp_path / "m.kgm")).stream(), session(model).stream()
    for length in (3, 1, 300):
        assert bits(own.run(None, feeds := {"x": floats(1, length, 70)})) == bits(other.run(None, feeds))
    assert own.length == 304


def test_a_graph_config_with_no_weights(tmp_path):
    nodes = [{"op": "Neg", "inputs": ["x"], "outputs": ["y"]}]
    config = {"op": "graph", "opset": 21, "inputs": [{"name": "x", "shape": [None]}], "nodes": nodes, "outputs": ["y"]}
    assert opened(compiled(config, tmp_path / "m.kgm"), verify=True).run(None, {"x": [1, 2]})[0].tolist() == [-1, -2]


def test_a_rank_or_an_axis_needs_samples(tmp_path):
    net = Net()
    model = net.model(net.ReduceSum(net.input("x", None), net.input("axes", [1], np.int64), keepdims=0))
    with pytest.raises(ArgumentError, match="the value of 'x': pass `feeds`"):
        compiled(model, tmp_path / "m.kgm")
    with pytest.raises(ArgumentError, match="the value of 'axes', 'x'"):
        compiled(model, tmp_path / "m.kgm", feeds={"x": [1]})
    samples = [{"x": floats(2, 3), "axes": [axis]} for axis in (0, 1, 0)]
    own = opened(compiled(model, tmp_path / "m.kgm", feeds=samples))
    for axis in (1, 0):
        assert own.run(None, {"x": [[1, 2], [3, 5]], "axes": [axis]})[0].tolist() == [[4, 7], [3, 8]][axis]
    with pytest.raises(ArgumentError, match=r"no code for a call with 'x' of rank 1 and 'axes' = \[0\]"):
        own.run(None, {"x": [1], "axes": [0]})


def test_a_fed_initializer_and_sizes_that_differ_need_samples(tmp_path):
    net = Net()
    net.constant(floats(70), net.input("scale", [70]))
    model = net.model(net.Mul(net.Add(net.input("a", ["n", 70]), net.input("b", ["n", 70])), "scale"))
    plain = {"a": floats(3, 70), "b": floats(3, 70, seed=1)}
    samples = [plain | {"scale": floats(70, seed=2)}, plain | {"b": floats(1, 70)}]
    without = opened(compiled(model, tmp_path / "a.kgm"))
    for feeds, message in zip(
        samples, ("a feed for the initializer 'scale'", "n is 1 here, and 3 in 'a'"), strict=True
    ):
        with pytest.raises(ArgumentError, match=message):
            without.run(None, feeds)
    own, other = opened(compiled(model, tmp_path / "b.kgm", feeds=samples)), session(model)
    for feeds in (*samples, plain):
        assert bits(own.run(None, feeds)) == bits(other.run(None, feeds))
    with pytest.raises(ArgumentError, match="no input 'c'"):
        compiled(model, tmp_path / "c.kgm", feeds={"c": 1})


def test_a_model_that_cannot_be_built_writes_nothing(path, tmp_path):
    for model, message in ((single("Odd", {"x": floats(2)}), "Odd"), (path, "compiled already")):
        with pytest.raises(ConfigError, match=message):
            compiled(model, tmp_path / "m.kgm")
    for name, message in (("m.onnx", "ends with .kgm"), ("no/m.kgm", "existing folder")):
        with pytest.raises(ArgumentError, match=message):
            compiled(network(), tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("seed", [7100, *map(thorough, range(7101, 7140))])
def test_random_graphs_give_the_sessions_bits(seed, tmp_path):
    model, all_feeds, _ = random_graph(seed)
    own, other = opened(compiled(model, tmp_path / "m.kgm", feeds=all_feeds)), session(model)
    for feeds in all_feeds:
        assert bits(own.run(None, feeds)) == bits(other.run(None, feeds))
