"""Levels and tolerances through the commands, and through what they write. All build the same few kernels."""

import json
import sys

import numpy as np
import onnx
import pytest

from kernelgen_client import Client, ConfigError
from kernelgen_client.onnx import InferenceSession, compile_model
from kernelgen_client.tolerance.levels import is_coarser_elsewhere
from kernelgen_client.tolerance.search import MixSearch
from kernelgen_service.cli import bench_model, limits, peers
from support import needs
from support.dial import QUIET, SIDE, rounding, samples, three_layers
from support.graphs import Net, floats
from support.machines import BEST
from support.services import isolated  # noqa: F401

pytestmark = rounding
SAMPLES = samples(2)
TOLERANCE = "--tolerance", "2e-06", "--samples", "0.npz", "1.npz"
QUICKLY = "--seconds", "0.01", "--threads", "1"


@pytest.fixture(autouse=True)
def files(kernelgen, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    monkeypatch.setitem(sys.modules, "openvino", None)
    onnx.save(three_layers(), "m.onnx")
    np.save("x.npy", SAMPLES[0]["x"])
    for index, sample in enumerate(SAMPLES):
        np.savez(f"{index}.npz", **sample)


def result(model, **options):
    return InferenceSession(model, **options).run(None, SAMPLES[0])[0]


@pytest.mark.thorough
def test_every_command_takes_a_level(kernelgen):
    low = result("m.onnx", precision="low")
    assert not np.array_equal(low, result("m.onnx"))
    kernelgen("run", "m.onnx", "x=x.npy", "-o", "y.npy", "--precision", "LOW")
    kernelgen("compile", "m.onnx", "--target", BEST, "--precision", "low")
    kernelgen("build", "m.onnx", "--precision", "low", "--target", BEST, "-o", "c.kgm", "-o", "c.h")
    kernelgen("bundle", "m.onnx", "--precision", "low", "--target", BEST, "-o", "m.bundle")
    offline = Client(bundle="m.bundle", offline=True, cache_dir="empty")
    for same in (np.load("y.npy"), result("m.kgm"), result("c.kgm"), result("m.onnx", precision="low", client=offline)):
        np.testing.assert_array_equal(same, low)
    assert "precision=low" in kernelgen("explain", "m.onnx", "--passes", "--precision", "low")
    with pytest.raises(ConfigError, match=r"precision: .*m\.kgm was compiled with low"):
        InferenceSession("m.kgm", precision="high")


@pytest.mark.thorough
def test_explain_says_why_a_product_stays_in_f32(kernelgen, monkeypatch):
    monkeypatch.setattr(limits, "_IN_MEMORY", 512)
    net = Net()
    onnx.save(net.model(net.Cos(net.MatMul(net.input("x", [2, SIDE]), floats(SIDE, 4)))), "angles.onnx")
    assert "1 layer(s) kept in f32: its result is an angle" in kernelgen(
        "explain", "angles.onnx", "--precision", "high", *QUICKLY
    )


def test_a_file_keeps_its_choice_and_a_second_start_does_not_search(kernelgen, monkeypatch):
    kernelgen("compile", "m.onnx", "--target", BEST, *TOLERANCE)
    choice = InferenceSession("m.kgm", tolerance=2e-06).choice
    assert list(choice.mix.values()) == [QUIET] and str(choice) in kernelgen("verify", "m.kgm")
    with pytest.raises(ConfigError, match=r"tolerance: .*m\.kgm was compiled with 2e-06"):
        InferenceSession("m.kgm", tolerance=0.1)

    monkeypatch.delattr(MixSearch, "choose")
    assert compile_model("m.onnx", "again.kgm", targets=BEST, tolerance=2e-06, samples=SAMPLES) == choice
    kernelgen(
        "run", "m.onnx", "x=x.npy", "-o", "y.npy", "--precision", choice.precision, "--mix", json.dumps(choice.mix)
    )
    for same in (np.load("y.npy"), result("m.onnx", tolerance=2e-06, samples=SAMPLES, client=Client(offline=True))):
        np.testing.assert_array_equal(same, result("m.kgm"))
    assert "0 kernels" in kernelgen("cache", "clear")


@pytest.mark.thorough
def test_a_level_is_not_measured_for_a_target_that_rounds_further(kernelgen):
    choice = compile_model("m.onnx", "m.kgm", targets="sse41,neon_i8mm", tolerance=0.1, samples=SAMPLES)
    assert (choice.precision, choice.target, choice.untried) == ("low", "sse41", ["medium"])
    assert is_coarser_elsewhere("high", "neon", ["avx2"], Client())


def test_mistakes_are_named(kernelgen):
    assert "needs `samples`" in kernelgen("compile", "m.onnx", "--tolerance", "0.01", fails=True)
    assert "need a `tolerance`" in kernelgen("bench", "m.onnx", "--samples", "0.npz", fails=True)
    assert "no node 99" in kernelgen("compile", "m.onnx", "--mix", '{"low": [99]}', fails=True)
    assert "expected levels with their nodes" in kernelgen("compile", "m.onnx", "--mix", "low", fails=True)
    kernel = '{"op": "matmul", "m": 2, "n": 2, "k": 2}'
    assert "--precision is for a model" in kernelgen("bench", kernel, "--precision", "high", fails=True)


def test_bench_times_every_level(kernelgen):
    needs.module("onnxruntime")
    levels = json.loads(kernelgen("bench", "m.onnx", "x=x.npy", "--json", *QUICKLY))["levels"]
    assert list(levels) == ["highest", "high", "medium", "low"]
    assert levels["highest"]["error"] < 1e-6 and 1e-5 < levels["low"]["error"] < 0.1
    text = kernelgen("bench", "m.onnx", *TOLERANCE, *QUICKLY)
    assert "kernelgen, tolerance 2e-06" in text and "these were made up: x" in text


def test_bench_takes_a_compiled_file_with_its_model(kernelgen):
    needs.module("onnxruntime")
    kernelgen("compile", "m.onnx", "--target", BEST, "--precision", "low")
    text = kernelgen("bench", "m.kgm", "m.onnx", "x=x.npy", "--tolerance", "1e-5", *QUICKLY)
    assert "rounded, as its `precision` asked" in text and "kernelgen, m.kgm" in text
    onnx.save(three_layers(seed=5), "other.onnx")
    assert "is it the same model?" in kernelgen("bench", "m.kgm", "other.onnx", *QUICKLY, fails=True)


@pytest.mark.parametrize(
    ("theirs", "verdict"),
    [
        ({"ONNX Runtime": 0, "OpenVINO": 0.02}, "correct for a quantised model"),
        ({"ONNX Runtime": 0}, "not judged"),
        ({"ONNX Runtime": 0, "OpenVINO": 0.001, **dict.fromkeys(peers.AS_INSTALLED, 0.05)}, None),
    ],
)
def test_a_quantised_model_is_judged_by_the_peers_spread(theirs, verdict):
    config = {"nodes": [{"op": "DynamicQuantizeLinear"}]}
    contenders = {name: bench_model._Contender(None, error) for name, error in theirs.items()}
    judge = type("Judge", (), {"unchecked": "", "skipped": []})
    if verdict:
        assert bench_model._verdict(config, 0.03, contenders, judge, 1e-3).startswith(verdict)
    else:
        with pytest.raises(bench_model.UsageError, match="the result is wrong"):
            bench_model._verdict(config, 0.03, contenders, judge, 1e-3)
