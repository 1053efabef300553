"""What a valid ONNX file may hold that exporters seldom write, and files of other formats."""

import gzip
import io
import json
import pickle
import struct
import zipfile

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, helper, inliner, parser

from kernelgen_client import ConfigError
from kernelgen_client.onnx.functions import write_out_functions
from kernelgen_service.cli.inputs import read_source
from support.compiled import compiled, opened
from support.graphs import Net, assert_close, by_onnxruntime, config_of, floats, session

X = np.float32([[[-4, 1], [2, -8]]])


def parsed(graph, *functions, opset=21):
    """Each function is its opset and its text. The graph takes `x`."""
    texts = (f'<domain: "own", opset_import: ["": {version}, "own": 1]> {text}' for version, text in functions)
    header = f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]> g (float[1, 2, 2] x) =>'
    return parser.parse_model(" ".join([header, graph, *texts]))


def assert_gives(model, *expected):
    assert_close(session(model).run(None, {"x": X}), expected)


def test_an_output_that_is_listed_twice():
    net = Net()
    x = net.input("x", ["n", 2, 2])
    y, z = net.Neg(x), net.Abs(x)
    model = net.model(y, y, z, x, x)
    own = session(model, outputs=[z, y])
    assert [output.name for output in own.get_outputs()] == [y, y, z, x, x]
    results = own.run(None, {"x": X})
    assert_close(results, [-X, -X, abs(X), X, X])
    assert not np.shares_memory(*results[:2])
    assert_close(own.run([z, y, z], {"x": X}), [abs(X), -X, abs(X)])
    assert_close(session(config_of(model)).run(None, {"x": X}), results)


def test_a_compiled_file_keeps_an_output_that_is_listed_twice(tmp_path):
    path = compiled(parsed("(y, y, z) { y = Neg(x)  z = Abs(x) }"), tmp_path / "m.kgm")
    assert_close(opened(path).run(None, {"x": X}), [-X, -X, abs(X)])


def test_a_stream_whose_outputs_are_listed_twice():
    net = Net()
    (present,) = net.Concat(
        net.input("past", [2, "old", 3]), net.input("x", [2, "new", 3]), axis=1, outputs=["present"]
    )
    total = net.ReduceSum(present, [1])
    own, tokens = session(net.model(total, total, present, present)), floats(2, 3, 3)
    stream = own.stream()
    for length in (1, 2, 3):
        right = tokens[:, :length]
        results = stream.run([total, present], {"x": right[:, -1:]})
        assert_close(results, [right.sum(1, keepdims=True), right])
    assert_close(stream.run(None, {"x": tokens[:, :0]}), results[:1] * 2)
    assert_close(own.run(None, {"past": tokens[:, :2], "x": tokens[:, 2:]})[2:], [tokens, tokens])


def test_defaults_through_nested_functions():
    model = parsed(
        """(a, b, c, d, e) {
            a = own.Outer(x)  b = own.Outer<gain = 3.0>(x)  c = own.Own(x)  d = own.Outermost(x)  e = own.Bare(x)
        }""",
        (21, "Inner <slope: float = 0.5> (p) => (q) { q = LeakyRelu<alpha: float = @slope>(p) }"),
        (21, "Outer <gain> (p) => (q) { q = own.Inner<slope: float = @gain>(p) }"),
        (21, "Own <gain: float = 2.0> (p) => (q) { q = own.Outer<gain: float = @gain>(p) }"),
        (21, "Outermost <other> (p) => (q) { q = own.Own<gain: float = @other>(p) }"),
        (21, "Bare <slope> (p) => (q) { q = LeakyRelu<alpha: float = @slope>(p) }"),
    )
    assert_gives(model, *(np.where(X < 0, X * slope, X) for slope in (0.5, 3, 2, 2, 0.01)))


def test_a_function_that_lacks_inputs_or_returns_one():
    model = parsed(
        "(a, b, c, d) { a, b, c = own.F(x)  d = own.F(x, a0)  a0 = Constant<value_float = 0.0>() }",
        (21, "F (p, low) => (q, p, q) { q = Clip(t, low)  t = Neg(p) }"),
    )
    assert_gives(model, -X, X, -X, np.maximum(-X, 0))


def test_graphs_in_functions_keep_their_own_names():
    model = parsed(
        """(y) {
            t = Abs(x)  t__1 = Neg(t)
            y = own.Choose<side = s () => (r) { r = own.Double(t__1) }>(x)
        }""",
        (21, "Double (p) => (t) { t = Add(p, p) }"),
        (
            21,
            """Choose <side> (p) => (q) {
                t = Neg(p)  yes = Constant<value = bool {1}>()  no = Not(yes)
                a = If<then_branch: graph = @side, else_branch = e () => (r) { r = Identity(t) }>(yes)
                b = If<then_branch: graph = @side, else_branch = e () => (r) { r = own.Double(t) }>(no)
                q = Add(a, b)
            }""",
        ),
    )
    assert_gives(model, -2 * abs(X) - 2 * X)


def test_functions_become_the_nodes_that_onnx_makes_of_them():
    """A request holds those names, so the bundles and caches of such models depend on them."""
    model = parsed(
        "(y) { [first] a = own.F(x)  y = own.F(a) }",
        (21, "G (p) => (q) { [neg] t = Neg(p)  q = Abs(t) }"),
        (
            21,
            """F (p) => (q, unused) {
                [call] t = own.G(p)  [neg] unused = Neg(t)  c = Cast<to = 9>(t)
                [if] q = If(c) <
                    then_branch = a () => (r) { u = Abs(t)  [neg] r = own.G(u) },
                    else_branch = b () => (r) <float w = {1.0}> { u = Neg(t)  r = Add(u, w) }
                >
            }""",
        ),
    )
    expected = inliner.inline_local_functions(model)
    write_out_functions(model)
    assert config_of(model) == config_of(expected)


def test_a_function_keeps_its_own_opset():
    compatible = parsed("(y) { y = own.F(x) }", (14, "F (p) => (q) { t = Relu(p)  q = Neg(t) }"), opset=17)
    assert_gives(compatible, *by_onnxruntime(compatible, {"x": X}))
    model = parsed(
        "(a, b, c, d) { a, b = own.Old(x)  c = Softmax<axis = 1>(x)  d = own.New(x) }",
        (11, "Old (p) => (q, r) { q = Softmax<axis = 1>(p)  t = own.New(p)  r = ReduceSum<axes = [2]>(t) }"),
        (22, "New (p) => (q) { q = Softmax<axis = 1>(p) }"),
        opset=13,
    )
    flat, along = np.exp(X) / np.exp(X).sum(), np.exp(X) / np.exp(X).sum(1, keepdims=True)
    assert_gives(model, flat, along.sum(2, keepdims=True), along, along)


def test_a_model_whose_only_opset_is_its_functions():
    model = parsed("(y) { y = own.F(x) }", (17, "F (p) => (q) { q = Neg(p) }"))
    del model.opset_import[0]
    assert_gives(model, -X)


def test_attributes_with_no_type():
    model = parsed("""(a, b, c, d, e, f) {
        a = LeakyRelu<alpha = 0.5>(x)  b = Transpose<perm = [0, 2, 1]>(x)  c = Concat<axis = 0>(x, x)
        d = Einsum<equation = "abc->cb">(x)  yes = Constant<value = bool {1}>()  f = Constant<value_floats = [2.0]>()
        e = If(yes) <then_branch = t () => (r) { r = Neg(x) }, else_branch = e () => (r) { r = Abs(x) }>
    }""")
    for node in model.graph.node:
        for attribute in node.attribute:
            attribute.ClearField("type")
    expected = np.where(X < 0, X / 2, X), X.transpose(0, 2, 1), np.concatenate([X, X]), X[0].T, -X, np.float32([2])
    assert_gives(model, *expected)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ([{}], "'alpha' of the 'LeakyRelu' node 'n' has no type, and no value"),
        ([{"f": 0.5, "i": 1}], "has no type, and several values"),
        ([{"type": "FLOAT", "i": 1}], "has the type float, and a value of another"),
        ([{"type": "TENSORS"}], "its attribute alpha must be of type float"),
        ([{"type": "TYPE_PROTO"}], "its attribute alpha must be of type float"),
        ([{"f": 0.5}, {"f": 0.25}], "has the attribute 'alpha' twice"),
    ],
)
def test_no_attribute_is_passed_over(attributes, message):
    model = parsed("(y) { [n] y = LeakyRelu(x) }")
    model.graph.node[0].attribute.extend(AttributeProto(name="alpha", **fields) for fields in attributes)
    with pytest.raises(ConfigError, match=message):
        session(model)


def safetensors(header_size):
    header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).ljust(header_size)
    return struct.pack("<Q", header_size) + header.encode() + bytes(4)


def archive(name):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as file:
        file.writestr(name, b"content")
    return data.getvalue()


FORMATS = {
    "a GGUF file": b"GGUF" + struct.pack("<IQQ", 3, 0, 0),
    "a safetensors file": safetensors(96),
    "a safetensors file, and": safetensors(264),  # whose first byte is that of an ONNX file
    "a PyTorch checkpoint": archive("model/data.pkl"),
    "a ZIP archive": archive("model.onnx"),
    "a Python pickle": pickle.dumps({}),
    "an HDF5 file": b"\x89HDF\r\n\x1a\n",
    "in ONNX Runtime's own format": b"\x14\0\0\0ORTM" + bytes(20),
    "a TensorFlow Lite model": b"\x1c\0\0\0TFL3" + bytes(20),
    "a compressed file": gzip.compress(b"model", mtime=0),
    "a web page": b"\n<!DOCTYPE html>",
    "XML": b'<?xml version="1.0"?><net name="model">',
    "JSON": b'{\n  "irVersion": "10"}',
    "ONNX's text form": onnx.printer.to_text(parsed("(y) { y = Neg(x) }")).encode(),
}


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_of_another_format_is_named(tmp_path, kind):
    (path := tmp_path / "model.bin").write_bytes(FORMATS[kind])
    for given in (path, FORMATS[kind]):
        with pytest.raises(ConfigError, match=f" is {kind}"):
            session(given)


def test_the_command_line_names_them_too(tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(FORMATS["a GGUF file"])
    with pytest.raises(ConfigError, match=r"model\.gguf is a GGUF file"):
        read_source(str(path))


def test_a_folder_and_a_model_that_only_looks_like_another_format(tmp_path):
    with pytest.raises(ConfigError, match="is a folder"):
        session(tmp_path)
    model = helper.make_model(parsed("(y) { y = Neg(x) }").graph, producer_name="ORTM")
    assert model.SerializeToString()[4:8] == b"ORTM"
    assert_gives(model, -X)
