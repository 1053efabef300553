"""Outputs that are texts or maps: in sessions, compiled files and C."""

import subprocess

import numpy as np
import pytest
from onnx import TensorProto, helper

from kernelgen.hardware.targets import TARGETS
from kernelgen_client import ConfigError
from support import needs
from support.c_model import build, link
from support.classical import WIDTH, Pipeline, features, labelled
from support.compiled import compiled, forged, opened, split
from support.graphs import by_onnxruntime, session
from support.machines import BEST
from support.services import isolated  # noqa: F401

TEXTS = ['zé"\\ */\n??/', "", "ant"]
FEEDS = {"x": features(9)}
WORDS = np.array(["cat", "dog", "eel", "fox", "gnu"], object)


def assert_same(results, expected):
    """The order of a map's keys counts too."""
    for result, right in zip(results, expected, strict=True):
        if isinstance(right, list):
            assert repr(result) == repr(right)
        else:
            assert (result.dtype, result.shape, result.tolist()) == (right.dtype, right.shape, right.tolist())


def described(own):
    return [(x.name, x.type, x.shape) for x in own.get_outputs()]


@pytest.mark.parametrize("labels", [TEXTS, [3, -1, 2**40]])
def test_a_session_and_its_file_give_what_onnx_runtime_gives(labels, tmp_path):
    model = labelled(labels)
    peer = needs.module("onnxruntime").InferenceSession(model.SerializeToString())
    for own in (session(model), opened(compiled(model, tmp_path / "net.kgm", targets=BEST))):
        assert described(own) == described(peer)
        for names in (None, ["scores"], ["label"], ["scores", "label", "scores"]):
            assert_same(own.run(names, FEEDS), peer.run(names, FEEDS))
        assert [len(x) for x in own.run(None, {"x": features(0)})] == [0, 0]


def test_maps_with_many_keys():
    net = Pipeline()
    model = net.model(net.ml("ZipMap", net.input("x", [40]), classlabels_int64s=range(40, 0, -1)))
    feeds = {"x": np.arange(40, dtype="f")}
    assert_same(session(model).run(None, feeds), by_onnxruntime(model, feeds))


def test_texts_pass_through_the_nodes_that_move_or_encode_them():
    net = Pipeline()
    x = net.input("x", ["rows"], np.int64)
    picked = net.Reshape(net.ml("ArrayFeatureExtractor", WORDS, x), [-1])
    encoded = net.ml("LabelEncoder", x, keys_int64s=[0, 4], values_strings=["dog", "hen"], default_string="?")
    mapped = net.ml("CategoryMapper", x, cats_int64s=[1], cats_strings=["one"], default_string="other")
    joined = net.Concat(net.Cast(picked, to=TensorProto.STRING), encoded, mapped, axis=0)
    back = net.ml("LabelEncoder", joined, keys_strings=["dog", "one"], values_int64s=[1, 2])
    model = net.model(joined, back, net.Gather(joined, np.int64(1)))
    feeds = {"x": np.int64([4, 1, 0])}
    own = session(model)
    assert_same(own.run(None, feeds), by_onnxruntime(model, feeds))
    assert [x.type for x in own.get_outputs()] == ["tensor(string)", "tensor(int64)", "tensor(string)"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda net, text: net.Cast(text, to=1, name="it"), "the Cast node 'it' works on texts"),
        (lambda net, text: net.Equal(text, "x", name="it"), "the Equal node 'it' works on texts"),
        (lambda net, text: net.ml("OneHotEncoder", "x", cats_strings=["a"], name="it"), "node 'it' works on texts"),
        (lambda net, text: net.Cast("x", to=TensorProto.STRING, name="it"), "'it': its to is ONNX's type 8"),
        (lambda net, text: net.Neg(net.ml("ZipMap", "x", classlabels_int64s=[1]), name="it"), "'it' takes maps"),
    ],
)
def test_other_work_on_texts_or_maps_is_refused(make, message):
    net = Pipeline()
    text = net.ml("ArrayFeatureExtractor", WORDS, net.input("x", [1], np.int64))
    with pytest.raises(ConfigError, match=message):
        session(net.model(make(net, text)))


def test_a_text_input_is_refused():
    net = Pipeline()
    net.inputs.append(helper.make_tensor_value_info("city", TensorProto.STRING, ["rows", 1]))
    with pytest.raises(ConfigError) as error:
        session(net.model(net.ml("OneHotEncoder", "city", cats_strings=["Oslo"])))
    assert str(error.value) == "the model is not supported: the input 'city' has the type string"


@pytest.mark.parametrize(
    "change",
    [{"texts": []}, {"texts": [1]}, {"in_texts": ["scores"]}, *({"maps": {"scores": x}} for x in ([1], [1, "a", 2]))],
)
def test_a_file_whose_labels_do_not_fit_is_damaged(change, tmp_path):
    path = compiled(labelled(TEXTS), tmp_path / "net.kgm", targets=BEST)
    body, index = split(path.read_bytes())
    index["labels"] |= change
    path.write_bytes(forged(body, index))
    with pytest.raises(ConfigError, match=r"is damaged: .*labels"):
        opened(path)


PROGRAM = f"""
#include <stdio.h>
#include "net.h"

int main(void) {{
    const char *labels[] = net_LABELS_label, *keys[] = net_LABELS_scores;
    float x[{WIDTH}] = {{0}};
    kernelgen_tensor_t inputs[] = {{{{x, 2, {{1, {WIDTH}}}}}}}, outputs[net_OUTPUTS];
    net_model *model;
    net_context *context;
    if (net_load(&model, "net.kgm", 0) || net_open(&context, model)) return 1;
    if (net_run(context, inputs, outputs, 0, 0)) return 2;
    printf("%s", labels[*(const int64_t *)outputs[net_OUTPUT_label].data]);
    for (int i = 0; i < 3; i++) printf("|%s %g", keys[i], ((const float *)outputs[net_OUTPUT_scores].data)[i]);
    return 0;
}}
"""


@pytest.mark.thorough
def test_a_c_program_finds_the_labels_in_the_header(tmp_path, isolated):  # noqa: F811
    model = labelled(TEXTS)
    folder = build(model, tmp_path / "c", [BEST])
    (folder / "main.c").write_text(PROGRAM)
    program = link(folder, TARGETS[BEST].arch, "-std=c99", source=folder / "main.c")
    (label,), (scores,) = by_onnxruntime(model, {"x": np.zeros((1, WIDTH), "f")})
    expected = label + "".join(f"|{key} {scores[key]:g}" for key in TEXTS)
    assert subprocess.run(program, cwd=folder, capture_output=True, check=True).stdout.decode() == expected
