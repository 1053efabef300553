"""Whole models from their published weights: `optimize` beside eager PyTorch and ONNX Runtime, outputs compared."""

import io
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

from benchmarks.record import Row
from benchmarks.timing import in_turns
from kernelgen_client import Client, get_num_threads
from kernelgen_client.torch import optimize

RESNET = "timm/resnet18.a1_in1k"
MINILM, MINILM_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
SENTENCE = "A kernel is built for one shape, one fusion and one processor, and then serves a whole fleet. "
TOLERANCE = 1e-3


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend([nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)])

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        y += self.downsample(x)
        return y.relu_()


class ResNet18(nn.Module):
    """With the names that timm and torchvision give its tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(width // 2, 64), width), Block(width, width)) for width in (64, 128, 256, 512)
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, images: Tensor) -> Tensor:
        x = torch.max_pool2d(self.bn1(self.conv1(images)).relu_(), 3, 2, 1)
        scores: Tensor = self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))
        return scores


def _session(model: str | bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_num_threads()
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def _resnet() -> tuple[nn.Module, onnxruntime.InferenceSession, dict[str, dict[str, Tensor]]]:
    model = ResNet18().eval()
    exported: Any = io.BytesIO()  # PyTorch's annotation allows only a path
    model.load_state_dict(load_file(hf_hub_download(RESNET, "model.safetensors")))
    images = torch.randn(8, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        axes = {"images": {0: "batch"}}
        torch.onnx.export(model, (images,), exported, input_names=["images"], dynamic_axes=axes, dynamo=False)
    cases = {f"ResNet-18, {batch} × 224×224": {"images": images[:batch]} for batch in (1, 8)}
    return model, _session(exported.getvalue()), cases


def _minilm() -> tuple[nn.Module, onnxruntime.InferenceSession, dict[str, dict[str, Tensor]]]:
    tokenize = partial(AutoTokenizer.from_pretrained(MINILM), truncation=True, return_tensors="pt")
    cases = {
        f"all-MiniLM-L6-v2, {batch} × {tokens} tokens": dict(tokenize([SENTENCE * 8] * batch, max_length=tokens))
        for batch, tokens in ((1, 16), (1, 128), (16, 32))
    }
    return AutoModel.from_pretrained(MINILM).eval(), _session(hf_hub_download(MINILM_ONNX, "onnx/model.onnx")), cases


def _first(result: Any) -> np.ndarray:
    return np.asarray(result if isinstance(result, Tensor) else result[0])


@torch.no_grad()
def measure(client: Client) -> Iterator[Row]:
    for prepare in (_resnet, _minilm):
        model, session, cases = prepare()
        fast = optimize(model, next(iter(cases.values())), client=client)
        for name, inputs in cases.items():
            feeds = {name: tensor.numpy() for name, tensor in inputs.items()}
            runs = {"kernelgen": partial(fast, **inputs), "PyTorch": partial(model, **inputs)}
            runs["ONNX Runtime"] = partial(session.run, None, feeds)
            outputs = {who: _first(run()) for who, run in runs.items()}
            for who, output in outputs.items():
                np.testing.assert_allclose(output, outputs["PyTorch"], rtol=0, atol=TOLERANCE, err_msg=who)
            times = in_turns(runs, rounds=5, settle=get_num_threads() > 1)
            yield {
                "case": name,
                **{f"{who}, ms": 1e3 * time for who, time in times.items()},
                "speedup over PyTorch": times["PyTorch"] / times["kernelgen"],
                "largest difference": f"{abs(outputs['kernelgen'] - outputs['PyTorch']).max():.0e}",
            }
