"""`weights=` compresses a float model's linear layers, and a tied embedding is stored once."""

import numpy as np
import pytest
from onnx import helper

from kernelgen.config import parse
from kernelgen.config.graph import EXAMPLES, Compression
from kernelgen.reference import evaluate
from kernelgen_client import ArgumentError, ConfigError
from kernelgen_client.quantize import compress
from support.graphs import (
    MICROSOFT,
    Net,
    assert_close,
    by_onnxruntime,
    check,
    floats,
    run_guarded,
    session,
    thorough,
)


def layer(weights):
    net = Net()
    return net.model(net.MatMul(net.input("x", ["rows", len(weights)]), weights))


def stored(weights, how):
    """The weights as the layer has them."""
    ((result,),) = run_guarded(layer(weights), [{"x": np.eye(len(weights), dtype=np.float32)}], weights=how)
    return result


def error(x, right):
    return np.linalg.norm(x.astype(float) - right) / np.linalg.norm(right.astype(float))


def described(own):
    (program,) = own.variants.programs.values()
    return program.model, program.new_frame().words[program.model["memory"]["arena"]]


@pytest.mark.parametrize(
    ("how", "most"),
    [
        ("s8", 0.008), ("u4", 0.08), ("bf16", 0.002), thorough("f16", 0.0003), thorough("u8", 0.007),
        thorough("s4", 0.1), thorough("nf4", 0.09), thorough("f4_e2m1", 0.11),
        thorough({"dtype": "s8", "group": 16}, 0.006), thorough({"dtype": "u4", "group": None}, 0.1),
    ],
    ids=str,
)  # fmt: skip
def test_weights_of_any_size_keep_their_types_precision(how, most):
    weights = floats(71, 50)  # no whole number of groups, bytes or panels
    if how != "f16":
        weights[:, :3] *= np.float32([1e-8, 1e-20, 1e20])
    weights[:, 3] = 0
    got = stored(weights, how)
    assert most / 8 < error(got[:, 4:], weights[:, 4:]) < most
    assert all(error(got[:, column], weights[:, column]) < 1.5 * most for column in range(3))
    assert not got[:, 3].any()


def compressed(weights, dtype, **options):
    """The weights as `compress` rounds them."""
    config, arguments = compress(weights, dtype, **options)
    return evaluate(parse(config), arguments | {"src": np.eye(len(weights), dtype=np.float32)})["dst"]


def test_searching_each_groups_range_beats_taking_its_own():
    weights = floats(71, 50)
    assert error(stored(weights, "u4"), weights) < 0.97 * error(compressed(weights, "u4"), weights)


@pytest.mark.parametrize("dtype", ["u4", *map(thorough, ["s4", "nf4", "f4_e2m1", "u8", "s8"])])
def test_a_session_and_compress_round_to_the_same_bits(dtype):
    weights = floats(71, 50)
    weights[:, :4] *= np.float32([1e-8, 1e-20, 1e20, 0])
    in_session = stored(weights, {"dtype": dtype, "group": 32, "quantize": False})
    np.testing.assert_array_equal(in_session, compressed(weights, dtype, scale_dtype="bf16", clip=True))


def test_activations_are_rounded_unless_that_is_turned_off():
    weights, x = floats(71, 50), floats(5, 71)
    exact = x.astype(float) @ stored(weights, "s8")
    rounded, kept = (
        session(layer(weights), weights=how).run(None, {"x": x})[0]
        for how in ("s8", {"dtype": "s8", "quantize": False})
    )
    assert error(kept, exact) < 1e-6 and 1e-4 < error(rounded, exact) < 0.01


def test_small_tables_are_left_and_sensitive_layers_keep_8_bits():
    net = Net()
    x, frequencies = net.input("x", ["rows", 64]), floats(1, 40)
    angles = net.MatMul(net.input("places", ["rows", 1]), frequencies)
    own = session(net.model(angles, net.MatMul(x, floats(64, 32))), weights="int4")
    remarks = [(x["node"], x["text"].split(":")[0]) for x in described(own)[0]["remarks"]]
    assert remarks == [(0, "left as it is"), (1, "kept at 8 bits")]
    x, places = floats(3, 64), floats(3, 1)
    angles, y = own.run(None, {"x": x, "places": places})
    assert_close([angles], [places * frequencies])
    assert error(y, x @ floats(64, 32)) < 0.015


@pytest.mark.parametrize(("typed", "name"), [("int8", "s8"), ("INT4", "u4"), ("fp16", "f16"), ("bfloat16", "bf16")])
def test_the_names_that_people_type(typed, name):
    assert parse(EXAMPLES[0] | {"compress": typed}).compress == Compression(dtype=name)


@pytest.mark.parametrize("how", ["q4", 4, {"dtype": "u4", "quantize": 64}, {"dtype": "u4", "groups": 32}], ids=str)
def test_wrong_options_are_refused(how):
    with pytest.raises(ConfigError, match="compress"):
        session(layer(floats(64, 64)), weights=how)


def tied(table):
    net = Net()
    rows = net.Gather(name := net.constant(table), net.input("ids", [1, "length"], np.int64))
    return net.model(rows, net.MatMul(net.Tanh(rows), net.Transpose(name)))


IDS = {"ids": np.array([[0, 1099, 17, -1, 512]])}


@pytest.mark.parametrize("dtype", [np.float32, thorough(np.float16)])
def test_a_tied_table_is_stored_once(dtype):
    table = floats(1100, 63, dtype=dtype)
    rows, _ = check(tied(table), IDS, tolerance=10 * np.finfo(dtype).resolution)
    np.testing.assert_array_equal(rows, table[IDS["ids"]])
    own = session(tied(table))
    assert described(own)[1] < 1.1 * table.nbytes
    with pytest.raises(ArgumentError, match=r"Gather #0: the index -?\d+ is out of range"):
        own.run(None, {"ids": [[1100]]})


@pytest.mark.parametrize(
    "how",
    ["s8", thorough("bf16"), *(thorough({"dtype": x, "mixed": False}) for x in ("u4", "s4", "nf4", "u8"))],
    ids=str,
)
def test_a_compressed_tied_table_gives_its_layers_values(how):
    table = floats(1100, 63)
    ((rows, _),) = run_guarded(tied(table), [IDS], weights=how)
    assert_close([rows], [stored(table.T.copy(), how).T[IDS["ids"]]])
    assert described(session(tied(table), weights=how))[1] < 0.6 * table.nbytes


@pytest.mark.parametrize(("level", "has_zeros"), [(4, False), thorough(0, True), thorough(4, True)])
def test_a_tied_table_of_4_bits(level, has_zeros):
    net, random = Net(), np.random.default_rng(0)
    codes, scales = (
        net.constant(random.integers(256, size=(1100, 2, 16), dtype=np.uint8)),
        net.constant(floats(1100, 2)),
    )
    zeros = [net.constant(random.integers(256, size=(1100, 1), dtype=np.uint8))] * has_zeros
    ids, how = net.input("ids", [1, "length"], np.int64), {"domain": MICROSOFT, "bits": 4, "block_size": 32}
    rows = net.GatherBlockQuantized(net.Reshape(codes, [1100, 32]), ids, scales, *zeros, **how)
    model = net.model(rows, net.MatMulNBits(rows, codes, scales, *zeros, K=64, N=1100, accuracy_level=level, **how))
    (got,), right = run_guarded(model, [IDS]), by_onnxruntime(model, IDS)
    assert_close(got[:1], right[:1])
    assert error(got[1], right[1]) < 0.02
    assert described(session(model))[1] < 1.3 * 1100 * (32 + 8 + 2 * has_zeros)


def test_both_branches_of_a_merged_model_share_their_weights():
    net, weights = Net(), floats(128, 128)
    x, name, branches = net.input("x", ["rows", 128]), net.constant(weights), {}
    for side, function in (("then_branch", "Relu"), ("else_branch", "Tanh")):
        inner = Net(prefix=side)
        branches[side] = inner.graph(inner.node(function, inner.Gemm(x, name, transB=1)))
    net.inputs.append(helper.make_tensor_value_info("first", 9, []))
    model = net.model(net.If("first", **branches))
    check(model, *({"x": floats(3, 128), "first": np.array(first)} for first in (True, False)))
    assert described(session(model))[1] < 1.1 * weights.nbytes
