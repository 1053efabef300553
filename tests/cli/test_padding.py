"""Padded and sliced batches through the commands, and through what they write. All build the same kernels."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from kernelgen.hardware.targets import TARGETS
from kernelgen_client import Client, ConfigError
from kernelgen_client.onnx import InferenceSession, compile_model
from kernelgen_service.cli import bench_model, limits, peers
from support import needs
from support.c_model import converse, link
from support.encoders import LONGEST, WIDTH, encoder, texts
from support.graphs import assert_close, by_onnxruntime
from support.machines import BEST
from support.services import isolated  # noqa: F401

MODEL = encoder("lowest", "tokens", layers=1)
FEEDS = texts("xxxxx..", "xx.....", "...xxxx")
INPUTS = "ids=ids.npy", "mask=mask.npy"
QUICKLY = "--seconds", "0.01", "--threads", "1"


@pytest.fixture(autouse=True)
def files(kernelgen):
    onnx.save(MODEL, "m.onnx")
    save(FEEDS)


def save(feeds):
    for name, array in feeds.items():
        np.save(f"{name}.npy", array)


def in_several_slices():
    """Texts of every length. Their number is prime, so the last slice is smaller than the others."""
    return texts(*(("x" * (1 + row % LONGEST)).ljust(LONGEST, ".") for row in range(7001)))


def assert_skipped(results, feeds=FEEDS):
    assert_close(results, [by_onnxruntime(MODEL, feeds)[0] * feeds["mask"][..., None].astype("f4")], 2e-5)


def test_a_file_keeps_its_padding(kernelgen):
    kernelgen("compile", "m.onnx", "--padding", "skip")
    compile_model("m.onnx", "python.kgm", padding="SKIP")
    for path in ("m.kgm", "python.kgm"):
        assert_skipped(InferenceSession(path).run(None, FEEDS))
        assert_skipped(InferenceSession(path, padding="skip").run(None, FEEDS))
    with pytest.raises(ConfigError, match=r"padding: .*m\.kgm was compiled with skip"):
        InferenceSession("m.kgm", padding="keep")
    assert "compiled with skip" in kernelgen("run", "m.kgm", *INPUTS, "-o", "y.npy", "--padding", "keep", fails=True)
    assert "a compiled model gives only" in kernelgen("build", "m.kgm", "--padding", "keep", fails=True)


def test_mistakes_are_named(kernelgen):
    for padding in ("skipp", True, ""):
        with pytest.raises(ConfigError, match='padding: expected "keep" or "skip"'):
            InferenceSession("m.onnx", padding=padding)
    assert "invalid choice" in kernelgen("compile", "m.onnx", "--padding", "none", fails=True)
    kernel = '{"op": "matmul", "m": 2, "n": 2, "k": 2}'
    for command in (["bench"], ["run", "-o", "y.npy"], ["build"], ["tune"], ["bundle", "-o", "b", "--target", BEST]):
        assert "for a model" in kernelgen(*command, kernel, "--padding", "skip", fails=True)


def test_run_a_bundle_and_a_binding(kernelgen):
    kernelgen("run", "m.onnx", *INPUTS, "-o", "y.npy", "--padding", "skip")
    assert_skipped([np.load("y.npy")])
    kernelgen("bundle", "m.onnx", "--target", BEST, "--padding", "skip", "-o", "m.bundle")
    client = Client(bundle="m.bundle", offline=True, cache_dir="empty")
    session = InferenceSession("m.onnx", client=client, padding="skip")
    binding, room = session.io_binding(), np.ones((*FEEDS["ids"].shape, WIDTH), "f4")
    for name, array in FEEDS.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output(MODEL.graph.output[0].name, "cpu", 0, np.float32, room.shape, room.ctypes.data)
    session.run_with_iobinding(binding)
    assert_skipped([room])


def test_a_c_program_skips_padding_in_slices(kernelgen):
    kernelgen("build", "m.onnx", "--padding", "skip", "--prefix", "net", "-o", "net.o", "-o", "net.h", "-o", "net.kgm")
    program = link(Path.cwd(), TARGETS[BEST].arch)
    calls = [FEEDS, in_several_slices(), FEEDS]
    got = converse([program, "net.kgm", 2, "included"], [list(feeds.values()) for feeds in calls], [np.float32])
    for results, feeds in zip(got.results, calls, strict=True):
        assert_skipped(results, feeds)


def test_explain_sums_the_real_work_of_all_slices(kernelgen, monkeypatch):
    monkeypatch.setattr(limits, "_IN_MEMORY", 512)
    text = kernelgen("explain", "m.onnx", *INPUTS, "--padding", "skip", *QUICKLY)
    assert "1 layer(s) run on real tokens only: MatMul" in text
    feeds = in_several_slices()
    save(feeds)
    report = json.loads(kernelgen("explain", "m.onnx", *INPUTS, "--padding", "skip", "--json", *QUICKLY))
    products = [step for step in report["steps"] if step["kind"] == "matmul"]
    assert min(step["turns"] for step in products) > 1
    assert sum(step["flops"] for step in products) == 5 * 2 * WIDTH * WIDTH * feeds["mask"].sum()


def test_bench_judges_the_real_positions(kernelgen, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    needs.module("onnxruntime")
    monkeypatch.delitem(peers.PEERS, "OpenVINO")
    text = kernelgen("bench", "m.onnx", *INPUTS, "--padding", "skip", "--precision", "highest", *QUICKLY)
    assert "at the real positions" in text and "speed over the fastest peer" in text
    result = FEEDS["mask"][..., None].copy()
    assert bench_model._skipped_positions(result, FEEDS).tolist() == (FEEDS["mask"] == 0).tolist()
    result[0, 0] = 0
    assert bench_model._skipped_positions(result, FEEDS) is None
    assert bench_model._skipped_positions(0 * result, {"mask": np.ones_like(FEEDS["mask"])}) is None
