"""The ResNet example against PyTorch, on small random weights and on the real ones."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from kernelgen_client import Client
from support import needs

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_a_batch_of_odd_images(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    for name in ("torch", "onnx", "onnxruntime", "PIL", "huggingface_hub"):
        needs.module(name)
    example, random = importlib.import_module("classify"), np.random.default_rng(0)
    tensors = {"fc.weight": random.normal(size=(10, 24)), "fc.bias": random.normal(size=10)}
    for conv, norm, shape in [
        ("conv1", "bn1", (8, 3, 7, 7)),
        ("layer2.0.conv1", "layer2.0.bn1", (24, 8, 3, 3)),
        ("layer2.0.conv2", "layer2.0.bn2", (24, 24, 3, 3)),
        ("layer2.0.downsample.0", "layer2.0.downsample.1", (24, 8, 1, 1)),
    ]:
        tensors[f"{conv}.weight"] = random.normal(size=shape) / np.prod(shape[1:]) ** 0.5
        tensors |= {f"{norm}.{field}": random.uniform(0.5, 1.5, shape[0]) for field in ("weight", "running_var")}
        tensors |= {f"{norm}.{field}": random.normal(size=shape[0]) for field in ("bias", "running_mean")}
    tensors = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
    images = random.standard_normal((2, 3, 45, 63), np.float32)
    with Client(cache_dir=tmp_path) as client:
        model = example.ResNet(client, tensors, (1, 3, 32, 32))
    model.client = None  # no other shape needs a kernel
    model(-images)  # a pass must leave nothing behind for the next
    expected = example.PyTorch(tensors)(images)
    np.testing.assert_allclose(model(images), expected, rtol=0, atol=1e-4)
    np.testing.assert_allclose(example.OnnxRuntime(tensors, images.shape, 1)(images), expected, rtol=0, atol=1e-4)


def test_the_real_model_gives_pytorchs_logits(tmp_path):
    try:
        needs.module("huggingface_hub").hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError as error:
        needs.missing(f"the model cannot be downloaded: {error}")
    needs.module("PIL.Image").radial_gradient("L").resize((320, 240)).save(tmp_path / "rings.png")
    command = [sys.executable, EXAMPLES / "classify.py", tmp_path / "rings.png", "--threads=1"]
    environment = os.environ | {"KERNELGEN_CACHE_DIR": str(tmp_path / "cache")}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "winograd_4x3" in done.stdout
    kept = sorted(os.listdir(tmp_path / "cache/client"))
    done = subprocess.run([*command, "--size", "97", "130"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert sorted(os.listdir(tmp_path / "cache/client")) == kept
