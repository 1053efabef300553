"""The commands on an ONNX file and on a graph config."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from kernelgen.passes import PASSES
from kernelgen_client import Client, host_targets
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.fetching.transport import Transport
from kernelgen_client.models import made_up
from kernelgen_client.onnx import InferenceSession, verify_model
from kernelgen_service.cli import explain, limits, main, peers
from support import needs
from support.classical import features, labelled
from support.services import isolated, shared  # noqa: F401

RUDE = "pick\x1b[2J\x9b\n"
TABLE, WEIGHTS = np.arange(80, dtype="f4").reshape(10, 8) / 64, np.arange(32, dtype="f4").reshape(8, 4) - 9
IDS = np.array([[3, 9, 0]])
QUICKLY = "--seconds", "0.01", "--threads", "1"
GRAPH = {
    "op": "graph", "opset": 17,
    "inputs": [{"name": "x", "shape": ["rows", 4]}],
    "weights": [{"name": "w", "shape": [4]}],
    "constants": [{"name": "low", "values": "-inf"}],
    "nodes": [
        {"op": "Max", "inputs": ["x", "w", "low"], "outputs": ["m"]},
        {"op": "Elu", "inputs": ["m"], "outputs": ["y"], "attributes": {"alpha": 2}},
    ],
    "outputs": ["y"],
}  # fmt: skip


def save(path, nodes, inputs, **weights):
    tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()]
    inputs = [helper.make_tensor_value_info(*each) for each in inputs]
    output = helper.make_tensor_value_info("out/y", TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "test", inputs, [output], tensors)
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)]), path, "protobuf")


@pytest.fixture(autouse=True)
def files(kernelgen):
    """The model's `starts` and `ends` are no s64, so they travel only when the service asks for them."""
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["rows"], RUDE),
        helper.make_node("MatMul", ["rows", "weights"], ["product"], "layer"),
        helper.make_node("Relu", ["product"], ["positive"]),
        helper.make_node("Slice", ["positive", "starts", "ends", "axes"], ["out/y"]),
    ]
    cut = {name: np.array([value], "i4") for name, value in (("starts", 0), ("ends", 4), ("axes", 2))}
    save("m.onnx", nodes, [("ids", TensorProto.INT64, ["batch", "length"])], table=TABLE, weights=WEIGHTS, **cut)
    np.save("ids.npy", IDS)
    Path("g.json").write_text(json.dumps(GRAPH))


def assert_right(result):
    np.testing.assert_allclose(result, np.maximum(TABLE[IDS] @ WEIGHTS, 0), rtol=1e-6)


def test_run(kernelgen):
    Path("blob").write_bytes(Path("m.onnx").read_bytes())
    kernelgen("run", "m.onnx", "ids=ids.npy", "-o", "a.npy")
    kernelgen("run", "blob", "ids=[[3, 9, 0]]", "-o", "out/y=b.npy")
    assert_right(np.load("a.npy"))
    assert_right(np.load("b.npy"))
    kernelgen("run", "g.json", "x=[[1, 5, 1, 5]]", "w=[2, 2, 3, 3]", "-o", "c.npy")
    assert np.load("c.npy").tolist() == [[2, 5, 3, 5]]


def test_explain(kernelgen, monkeypatch):
    monkeypatch.setattr(limits, "_IN_MEMORY", 512)
    report = json.loads(kernelgen("explain", "m.onnx", "--size", "length=5", "--json", *QUICKLY))
    check, gather, product = report["steps"]
    assert (check["kind"], check["nodes"]) == ("reduce", gather["nodes"])
    assert report["inputs"] == {"ids": [1, 5]} and gather["nodes"] == [{"index": 0, "op": "Gather", "name": RUDE}]
    assert (product["kind"], product["flops"]) == ("matmul", 2 * 5 * 8 * 4)
    assert [node["op"] for node in product["nodes"]][:2] == ["MatMul", "Relu"]
    least = max(product[work] / report["limits"][work] for work in ("flops", "bytes"))
    assert product["of_limit"] == pytest.approx(least / product["seconds"])
    assert sum(kind["share"] for kind in report["kinds"]) == pytest.approx(1)

    text = kernelgen("explain", "m.onnx", "ids=ids.npy", "--weights", "int4", *QUICKLY)
    assert "1 layer(s) left as it is: 8 by 4 is too small for a layer: MatMul" in text
    assert r"Gather (pick\x1b[2J\x9b\n)" in text and "ids [1, 3]" in text
    assert all(line.isprintable() for line in text.split("\n"))
    assert len(json.loads(kernelgen("explain", "m.onnx", "--top", "1", "--json", *QUICKLY))["steps"]) == 1


def test_explain_predicts_for_threads_that_the_host_lacks(kernelgen, monkeypatch):
    monkeypatch.setattr(limits, "_IN_MEMORY", 512)
    monkeypatch.setattr(explain, "usable_cpus", lambda: 2)
    command = "explain", "m.onnx", "--size", "length=20000", "--seconds", "0.01", "--threads"
    assert "prediction" not in json.loads(kernelgen(*command, "2", "--json"))
    report = json.loads(kernelgen(*command, "5", "--json"))
    predicted = report["prediction"]
    assert (report["threads"], predicted["threads"]) == (1, 5)
    assert [step["step"] for step in predicted["steps"]] == [step["step"] for step in report["steps"]]
    assert predicted["steps"][-1]["threads"] == 5 < predicted["steps"][-1]["tasks"]
    text = kernelgen(*command, "5")
    assert "PREDICTION for 5 threads" in text and "predicted, not measured" in text
    assert all(line.isprintable() for line in text.split("\n"))


def test_explain_passes(kernelgen):
    text = kernelgen("explain", "m.onnx", "--passes", "--size", "length=5", "--target", "neon")
    assert "# after lowering\ninput ids: s64[batch, 5]" in text and "# after find_attention: no change" in text
    assert "f32[5*batch, 4] = MatMul(" in text.partition("# after require_layouts")[2]
    graphs = json.loads(kernelgen("explain", "g.json", "--passes", "--json"))
    assert [each["after"] for each in graphs] == ["lowering", *(each.__name__ for each in PASSES)]


@pytest.mark.parametrize("model", ["m.onnx", "g.json"])
def test_bench_checks_and_then_times(kernelgen, monkeypatch, model):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    needs.module("onnxruntime")
    monkeypatch.setitem(peers.PEERS, "OpenVINO", lambda *_: lambda feeds: [np.zeros(1)])
    monkeypatch.setattr(peers, "AS_INSTALLED", {})
    figures = json.loads(kernelgen("bench", model, "--precision", "highest", "--json", *QUICKLY))
    assert figures["difference"] < 1e-6 and list(figures["peers"]) == ["ONNX Runtime"]
    assert "differs" in figures["left_out"]["OpenVINO"]
    run = InferenceSession.run
    monkeypatch.setattr(InferenceSession, "run", lambda *arguments: [run(*arguments)[0] * 1.01])
    assert "the result is wrong" in kernelgen("bench", model, *QUICKLY, fails=True)


def test_bench_with_no_other_runtime(kernelgen, monkeypatch):
    for name in ("onnxruntime", "openvino"):
        monkeypatch.setitem(sys.modules, name, None)
    text = kernelgen("bench", "m.onnx", "--precision", "highest", *QUICKLY)
    assert "not checked: ONNX Runtime is not installed" in text and "OpenVINO is not installed" in text


@pytest.mark.parametrize(
    ("result", "expected", "close"),
    [([1, np.nan, -np.inf], [1, np.nan, -np.inf], True), ([0], [0], True), ([], [], True), ([np.nan], [1], False),
     ([1], [np.inf], False), ([1, 1], [1], False), ([0.1], [0], False)],
)  # fmt: skip
def test_the_difference_of_results(result, expected, close):
    assert (peers.difference([np.ones(1), np.array(result)], [np.ones(1), np.array(expected)]) < 1e-3) == close


def test_made_up_inputs_are_in_range():
    shapes = {"ids": ["b", "n"], "attention_mask": ["b", "n"], "position_ids": ["b", "n"], "lengths": ["b"]}
    inputs = {name: {"name": name, "dtype": "s64", "shape": shape} for name, shape in shapes.items()}
    inputs["x"] = {"name": "x", "dtype": "f16", "shape": ["b", 3, None, "w"]}
    inputs["state"] = {"name": "state", "dtype": "f32", "shape": [2, None, 8]}
    config = {"nodes": [{"op": "Gather", "inputs": ["table", "ids"]}], "sizes": {"w": {"max": 20}}}
    given = {"attention_mask": np.ones((2, 50), "i8")}
    feeds = made_up.feeds(inputs, given, {"x[2]": 7}, config, {"table": (3, 8)})
    assert (feeds["x"].shape, feeds["x"].dtype, set(feeds["ids"].flat)) == ((2, 3, 7, 20), "f2", {0, 1, 2})
    assert feeds["state"].shape == (2, 1, 8)
    assert (feeds["position_ids"].tolist(), feeds["lengths"].tolist()) == ([list(range(50))] * 2, [50, 50])


def test_a_session_opens_offline_from_a_bundle(kernelgen):
    save("rankless.onnx", [helper.make_node("Neg", ["x"], ["out/y"])], [("x", TensorProto.FLOAT, None)])
    target = "--target", host_targets()[0]
    kernelgen("bundle", "m.onnx", "g.json", *target, "-o", "a")
    assert "--input NAME=FILE for x" in kernelgen("bundle", "rankless.onnx", *target, "-o", "b", fails=True)
    kernelgen("bundle", "rankless.onnx", "--input", "x=[1]", *target, "-o", "b")

    def run(bundle, model, feeds, **more):
        client = Client(bundle=bundle, public_key=shared().public_key, offline=True)
        return InferenceSession(model, client=client, **more).run(None, feeds)[0]

    assert_right(run("a", "m.onnx", {"ids": IDS}))
    assert run("a", GRAPH, {"x": [[1, 5, 1, 5]]}, initializers={"w": [2, 2, 3, 3]}).tolist() == [[2, 5, 3, 5]]
    assert run("b", "rankless.onnx", {"x": [1, 2]}).tolist() == [-1, -2]
    assert not Path("cache").exists()


def test_compile_and_verify(kernelgen):
    said = kernelgen("compile", "m.onnx", "--target", f"{host_targets()[0]},neon", "--expose", "rows")
    assert f"public key: {shared().public_key}" in said
    client = Client(public_key=shared().public_key, offline=True)
    result, rows = InferenceSession("m.kgm", client=client).run(None, {"ids": IDS})
    assert_right(result)
    np.testing.assert_array_equal(rows, TABLE[IDS])
    kernelgen("run", "m.kgm", "ids=ids.npy", "-o", "y.npy")
    assert_right(np.load("y.npy"))
    assert "compiled already" in kernelgen("bench", "m.kgm", fails=True)
    assert "signatures: NOT CHECKED" in kernelgen("verify", "m.kgm")
    said = kernelgen("verify", "m.kgm", "--public-key", shared().public_key)
    assert "signatures: right" in said and "neon" in said
    assert "not signed" in kernelgen("verify", "m.kgm", "--public-key", kernelgen("key").strip(), fails=True)
    Path("m.kgm").write_bytes(Path("m.kgm").read_bytes().replace(TABLE.tobytes(), (-TABLE).tobytes()))
    assert "bytes of weights at offset" in kernelgen("verify", "m.kgm", fails=True)


@pytest.mark.thorough
def test_compile_with_samples_and_the_local_key(kernelgen, monkeypatch):
    monkeypatch.delenv("KERNELGEN_URL")
    save("rankless.onnx", [helper.make_node("Neg", ["x"], ["out/y"])], [("x", TensorProto.FLOAT, None)])
    assert "--input NAME=FILE for x" in kernelgen("compile", "rankless.onnx", fails=True)
    key = kernelgen("key").strip()
    assert kernelgen("compile", "rankless.onnx", "--input", "x=[1]", "--input", "x=[[1]]").split()[-1] == key
    session = InferenceSession("rankless.kgm", client=Client(public_key=key))
    assert [session.run(None, {"x": x})[0].tolist() for x in ([1, 2], [[3]])] == [[-1, -2], [[-3]]]


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def test_no_command_overwrites_its_model_or_a_file_that_was_not_named(kernelgen):
    kernelgen("compile", "m.onnx")
    Path("m.h").write_text("/* The user's own. */\n")
    before = contents()
    bundle = ["bundle", "m.onnx", "--target", "avx2", "-o"]
    for command in (
        [*bundle, "m.onnx"],
        ["run", "m.kgm", "ids=ids.npy", "-o", "./m.kgm"],
        ["build", "m.onnx", "--form", "artifact", "-o", "m.onnx"],
    ):
        assert "would overwrite the config or model" in kernelgen(*command, fails=True)
    assert ": m.h was not" in kernelgen("build", "m.kgm", fails=True)
    assert contents() == before
    Path("m.h").unlink()
    assert "`kernelgen build m.kgm` for" in kernelgen("build", "m.onnx", fails=True)
    assert contents() == {name: x for name, x in before.items() if name != "m.h"}
    os.mkfifo("pipe")
    assert "not a regular file" in kernelgen(*bundle, "pipe", fails=True)


def test_a_command_replaces_its_own_files(kernelgen):
    Path("y.npy").write_bytes(Path("ids.npy").read_bytes())
    for shift in (1, 0):
        nodes, inputs = [helper.make_node("Add", ["x", "w"], ["out/y"])], [("x", TensorProto.FLOAT, [2])]
        save("m.onnx", nodes, inputs, w=np.array([3, 4], "f4") + shift)
        before = contents()
        kernelgen("build", "m.onnx")
        kernelgen("run", "m.kgm", "x=[1, 1]", "-o", "y.npy")
        kernelgen("bundle", "m.onnx", "--target", host_targets()[0], "-o", "b")
        assert np.load("y.npy").tolist() == [4 + shift, 5 + shift]
        assert all(contents()[name] != before.get(name) for name in ("m.o", "m.h"))


def test_the_local_key_signs_for_whoever_has_exported_its_public_half(kernelgen, monkeypatch):
    monkeypatch.setattr("kernelgen_client.base_client.Embedded", lambda *_: Transport(shared().url, None, 60))
    monkeypatch.delenv("KERNELGEN_URL")
    monkeypatch.setenv("KERNELGEN_PUBLIC_KEY", kernelgen("key").strip())
    kernelgen("compile", "m.onnx", "-o", "compiled.kgm")
    kernelgen("build", "m.onnx")
    for name in ("compiled.kgm", "m.kgm"):
        assert_right(InferenceSession(name).run(None, {"ids": IDS})[0])
    other = kernelgen("key", "--key-file", "other.key").strip()
    assert f"the local key {other} is not in" in kernelgen("compile", "m.onnx", "--key-file", "other.key", fails=True)
    assert "no such key" in kernelgen("compile", "m.onnx", "--key-file", "typo.key", fails=True)
    assert not Path("typo.key").exists()


def test_compile_makes_no_key_and_its_file_runs_on_any_cpu_of_the_kind(kernelgen, monkeypatch, capsys):
    monkeypatch.setattr("kernelgen_client.base_client.Embedded", lambda *_: Transport(shared().url, None, 60))
    monkeypatch.delenv("KERNELGEN_URL")
    assert main(["compile", "m.onnx"]) == 0
    output, message = capsys.readouterr()
    assert "NOT SIGNED" in message and "`kernelgen key`" in message and "public key:" not in output
    assert {host_targets()[0], host_targets()[-1]} <= set(verify_model("m.kgm"))
    assert_right(InferenceSession("m.kgm", target=host_targets()[-1]).run(None, {"ids": IDS})[0])
    for name, value in {"KERNELGEN_PUBLIC_KEY": shared().public_key, "KERNELGEN_KEY_FILE": "unmounted.key"}.items():
        with monkeypatch.context() as meanwhile:
            meanwhile.setenv(name, value)
            assert "no such key" in kernelgen("compile", "m.onnx", fails=True)
    assert not Path("config").exists() and not Path("unmounted.key").exists()
    assert main(["key"]) == 0
    key, message = capsys.readouterr()
    assert "made a new signing key" in message
    assert f"public key: {key}" in kernelgen("compile", "m.onnx")
    monkeypatch.setenv("KERNELGEN_COMPILED_KEY", key)
    assert "signatures: right" in kernelgen("verify", "m.kgm")
    kernelgen("build", "m.onnx", "-o", "built.kgm", "-o", "built.h")
    assert "signatures: right" in kernelgen("verify", "built.kgm")


def test_build_for_a_foreign_target(kernelgen):
    kernelgen("build", "m.onnx", "--target", "neon", "--size", "batch=1", "-o", "m.kgen", "-o", "m.json")
    manifest, image = Artifact.decode(Path("m.kgen").read_bytes())
    assert manifest == json.loads(Path("m.json").read_text())
    assert {"name": "axes", "dtype": "s32", "shape": [1], "values": [2]} in manifest["config"]["constants"]
    assert (manifest["arch"], manifest["model"]["inputs"][0]["shape"][0]) == ("aarch64", 1)
    assert len(image) == manifest["code_size"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["explain", "missing.onnx"], "missing.onnx: No such file"),
        (["explain", "cut.onnx"], "cut.onnx is damaged"),
        (["explain", '{"op": "matmul"}'], "only an ONNX model or a graph"),
        (["explain", "m.onnx", "--size", "n=4"], "free sizes are batch, length"),
        (["explain", "m.onnx", "--size", f"batch={10**18}"], "no memory can hold 'ids'"),
        (["explain", "m.onnx", "ids=ids.npy", "--size", "length=4"], "it is 3 in the given 'ids'"),
        (["explain", "m.onnx", "ids=[[10]]"], "out of range"),
        (["explain", "odd.onnx"], r"Odd\x1b"),
        (["explain", "odd.onnx", "--passes"], r"Odd\x1b"),
        (["bench", "m.onnx", "id=ids.npy"], "id: no such input; the model has ids"),
        (["bench", "m.onnx", "ids=missing.npy"], "neither a file"),
        (["bench", "g.json", "x=ids.npy"], "expected float32, got int64"),
        (["run", "g.json", "-o", "y.npy"], "give NAME=FILE for x, w"),
        (["run", "m.onnx", "ids=ids.npy", "-o", "z=y.npy"], "the outputs are out/y"),
        (["run", "two.json", "x=[[1, 2, 3, 4]]", "-o", "y=y.npy", "-o", "m=./y.npy"], "cannot hold both y and m"),
        (["build", "m.onnx", "-o", "m.o"], "name it with -o FILE.kgm"),
        (["build", "m.onnx", "-o", "m.s"], "a model gives an object, a header and weights"),
        (["build", "m.onnx", "--target", "avx2,neon"], "of one architecture"),
        (["build", "m.onnx", "--prefix", "1"], "must be a letter"),
        (["build", "m.onnx", "-o", "m.kgm", "-o", "missing/m.o"], "no such folder"),
        (["build", "odd.onnx"], "cannot be built"),
        (["build", "odd.onnx", "-o", "m.kgen"], "cannot be built"),
        (["build", json.dumps(GRAPH | {"weights": [{"name": "w", "shape": []}]}), "-o", "g.kgen"], "=FILE for w"),
        (["compile", "odd.onnx"], "cannot be built"),
        (["compile", "m.onnx", "-o", "m.onnx"], "ends with .kgm"),
        (["compile", "m.onnx", "--target", "avx3"], "expected some of the CPU targets"),
        (["compile", "m.onnx", "--weights", "s3"], "s3"),
        (["compile", "m.onnx", "--size", "n=2"], "is no size of an input"),
        (["compile", "g.json", "-o", "g.kgm"], "=FILE for the weights w"),
        (["compile", '{"op": "matmul"}'], "only an ONNX model or a graph"),
        (["verify", "m.onnx"], "not a compiled model"),
        (["bundle", "odd.onnx", "--target", "neon", "-o", "b"], "odd.onnx for neon: "),
        (["tune", "m.onnx", "--size", "n=4"], "they have batch, length"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else value,
)
def test_mistakes_are_named_and_write_nothing(kernelgen, arguments, message):
    Path("two.json").write_text(json.dumps(GRAPH | {"outputs": ["y", "m"]}))
    Path("cut.onnx").write_bytes(Path("m.onnx").read_bytes()[:100])
    save("odd.onnx", [helper.make_node("Odd\x1b", ["x"], ["out/y"], RUDE)], [("x", TensorProto.FLOAT, [1])])
    before = {path for path in Path().iterdir() if path.is_file()}
    said = kernelgen(*arguments, fails=True)
    assert message in said and "\x1b" not in said
    assert {path for path in Path().iterdir() if path.is_file()} == before


def test_a_model_with_texts_and_maps(kernelgen):
    needs.module("onnxruntime")
    onnx.save(labelled(["b", "a", RUDE]), "forest.onnx")
    np.save("x.npy", features(4))
    labels, maps = InferenceSession("forest.onnx", client=Client()).run(None, {"x": features(4)})
    output = kernelgen("run", "forest.onnx", "x=x.npy", "-o", "label.npy", "-o", "scores=scores.npy")
    assert "for the labels ['a', 'b', 'pick" in output and "\x1b" not in output
    assert np.load("label.npy").tolist() == labels.tolist()
    assert np.load("scores.npy").tolist() == [[row["a"], row["b"], row[RUDE]] for row in maps]
    assert "the result is correct" in kernelgen("bench", "forest.onnx", "x=x.npy", *QUICKLY)
    assert "trees" in kernelgen("explain", "forest.onnx", *QUICKLY)
