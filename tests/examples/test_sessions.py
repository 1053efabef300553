"""The examples that run on sessions. Those on real weights download and build for a minute, and so need --all."""

import importlib
import os
import subprocess
import sys
import wave
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from kernelgen_client import Client, host_targets
from kernelgen_client.hub import compile_pretrained
from support import needs
from support.services import environment, isolated, shared  # noqa: F401

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    needs.module("huggingface_hub")
    return importlib.import_module


@pytest.fixture
def run(request, tmp_path):
    """Runs a script, once its model is known to download, and returns its output."""
    if not request.config.getoption("all"):
        pytest.skip("real weights run only with --all")

    def run(script, *arguments, download=()):
        try:
            download and needs.module("huggingface_hub").hf_hub_download(*download)
        except OSError as error:
            needs.missing(f"the model cannot be downloaded: {error}")
        command, env = [sys.executable, EXAMPLES / script, *arguments], environment(KERNELGEN_URL=shared().url)
        env |= {"KERNELGEN_CACHE_DIR": os.environ["KERNELGEN_CACHE_DIR"], "KERNELGEN_NUM_THREADS": "1"}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def compile_from_hub(name, path, **options):
    try:
        needs.module("huggingface_hub").hf_hub_download(name, "config.json")
    except OSError as error:
        needs.missing(f"the model cannot be downloaded: {error}")
    with Client(shared().url) as client:
        compile_pretrained(name, path, client=client, targets=host_targets()[0], **options)
    return path


def test_the_chat_remembers(run, tmp_path):
    model = compile_from_hub("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "chat.kgm", weights="s8")
    output = run("chat.py", model, "--tokens", "30", "What is the capital of France?", "And of Italy?")
    assert "Paris" in output and "Rome" in output


def test_transcribing(run, example, tmp_path):
    needs.program("espeak-ng")
    needs.module("av")
    speak = example("speak")
    run("speak.py", "The morning train left the station.", download=(speak.VOICES, speak.VOICE))
    model = compile_from_hub("openai/whisper-tiny", tmp_path / "whisper.kgm")
    assert "train left the station" in run("transcribe.py", model, "speech.wav")


def test_the_demo_makes_a_model_where_it_cannot_download(example, monkeypatch, capsys):
    def unreachable(*_):
        raise ConnectionError

    demo = example("demo")
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    needs.module("onnxruntime")
    monkeypatch.setitem(sys.modules, "openvino", None)
    monkeypatch.setattr(demo, "hf_hub_download", unreachable)
    monkeypatch.setattr(demo, "made_up", partial(demo.made_up, layers=1, width=4))
    assert demo.main(["--url", shared().url, "--seconds", "0.01"]) == 0
    output = capsys.readouterr().out
    assert "cannot be downloaded" in output and "the result is correct" in output


def test_cores_of_lines_grow_into_boxes(example):
    needs.module("PIL")
    chances = np.zeros((32, 64))
    chances[4:8, 0:16] = chances[20:24, 30:46] = chances[12, 50] = 0.9  # two lines and a speck
    chances[10:16, 20:40] = 0.4  # too faint
    assert example("find_text").boxes(chances, (128, 32)) == [[0, 1, 37, 11], [55, 17, 97, 27]]


def test_the_demo(run):
    output = run("demo.py", download=("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    assert "minilm.onnx" in output and "the result is correct" in output


def test_embedding(run):
    sentences = "A dog barks.", "Tax is due in April.", "A puppy is noisy."
    output = run("embed.py", *sentences, download=("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    assert "'A dog barks.' is nearest to 'A puppy is noisy.'" in output


def test_classifying(run):
    portrait = Path(needs.module("matplotlib").get_data_path(), "sample_data/grace_hopper.jpg")
    assert "uniform" in run("classify.py", portrait, download=("microsoft/resnet-50", "model.safetensors"))


def test_speaking(run, example, tmp_path):
    needs.program("espeak-ng")
    speak = example("speak")
    assert speak.phonemes("Hello,\n it is 3.5!", "en").count(",") == 1
    run("speak.py", "Hello, this voice runs in one call.", download=(speak.VOICES, speak.VOICE))
    with wave.open(str(tmp_path / "speech.wav")) as file:
        samples = np.frombuffer(file.readframes(-1), np.int16)
        assert 1.5 < len(samples) / file.getframerate() < 4
    power = abs(np.fft.rfft(samples)) ** 2
    assert samples.std() > 300 and power[: len(power) // 4].sum() > 0.7 * power.sum()  # a voice, and not noise


def test_finding_text(run, tmp_path):
    from PIL import Image, ImageDraw

    from benchmarks import zoo

    picture, lines = Image.new("RGB", (500, 210), "white"), {(20, 30): "The first line", (210, 140): "and another 123"}
    draw = ImageDraw.Draw(picture)
    for place, text in lines.items():
        draw.text(place, text, fill="black", font_size=30)
    picture.save(tmp_path / "page.png")
    output = run("find_text.py", "page.png", "--model", zoo.MODELS["ocr_detector"].path())
    expected = [draw.textbbox(place, text, font_size=30) for place, text in lines.items()]
    np.testing.assert_allclose(np.loadtxt(output.splitlines()), expected, atol=12)
    assert Image.open(tmp_path / "boxes.png").getpixel(tuple(map(int, output.split()[:2]))) == (255, 0, 0)
