"""PyTorch models on `optimize`: beside eager PyTorch, `torch.compile` and ONNX Runtime, and in `generate`."""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageClassification, AutoTokenizer

from benchmarks import zoo
from benchmarks.mobilenet import mobilenet_v3
from benchmarks.models import lasting_client
from benchmarks.problem import WrongResult
from benchmarks.record import OURS, Row
from kernelgen_client import Client, get_num_threads
from kernelgen_client.timing import in_turns, steady
from kernelgen_client.torch import optimize, report
from kernelgen_service.cli.peers import difference, onnx_runtime

TOLERANCE = 1e-3
ROUNDS = 7
DECODERS = {"DistilGPT2": "distilbert/distilgpt2", "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct"}
PROMPT = "A kernel is built for one shape, one fusion and one processor. The reason why it is so fast is that"
NEW_TOKENS = 32
Feeds = Mapping[str, Tensor]


class Subject(NamedTuple):
    load: Callable[[], Any]
    file: zoo.Model  # the same model for ONNX Runtime
    cases: tuple[str, ...]
    other_sizes: tuple[tuple[int, ...], ...]


def _export_mobilenet(path: Path) -> None:
    images = torch.randn(2, 3, 224, 224)
    free = ({0: "batch"},)
    torch.onnx.export(mobilenet_v3(), (images,), path, input_names=["input"], dynamic_shapes=free, verbose=False)


def _images(batch: int) -> zoo.Feeds:
    return {"input": torch.randn(batch, 3, 224, 224).numpy()}


_BATCHES = {"1 image": partial(_images, 1), "4 images": partial(_images, 4)}
_MOBILENET = zoo.Model("MobileNetV3", "mobilenet_v3", _export_mobilenet, _BATCHES)
_IMAGES = ((2, 3, 224, 224), (1, 3, 168, 280))
SUBJECTS = [
    Subject(
        partial(AutoModel.from_pretrained, "sentence-transformers/all-MiniLM-L6-v2"),
        zoo.MODELS["minilm"],
        ("1 × 16 tokens", "1 × 128 tokens", "16 × 32 tokens"),
        ((3, 50), (1, 7)),
    ),
    Subject(partial(AutoModel.from_pretrained, "facebook/dinov2-small"), zoo.MODELS["dinov2"], ("1 image",), _IMAGES),
    Subject(
        partial(AutoModelForImageClassification.from_pretrained, "microsoft/resnet-50"),
        zoo.MODELS["resnet50"],
        ("1 image",),
        _IMAGES,
    ),
    Subject(mobilenet_v3, _MOBILENET, tuple(_BATCHES), _IMAGES),
]


def _first(result: Any) -> list[Any]:
    return [result if isinstance(result, Tensor) else result[0]]


def _require(case: str, result: Any, expected: Any) -> None:
    error = difference(_first(result), _first(expected))
    if error > TOLERANCE:
        raise WrongResult(f"{case} is off by {error:.2g}")


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _new_sizes(fast: nn.Module, model: nn.Module, example: Feeds, shapes: tuple[tuple[int, ...], ...]) -> float:
    """Return the seconds of the slowest first call at these shapes."""
    calls = [
        {
            name: x.flatten()[torch.arange(torch.Size(shape).numel()) % x.numel()].view(shape).clone()
            for name, x in example.items()
        }
        for shape in shapes
    ]
    slowest = max(_seconds(partial(fast, **feeds)) for feeds in calls)
    for feeds in calls:
        _require("a new size", fast(**feeds), model(**feeds))
    return slowest


@torch.no_grad()
def measure(_: Client) -> Iterator[Row]:
    for subject in SUBJECTS:
        model = subject.load().eval()
        session = onnx_runtime(subject.file.path(), get_num_threads())
        cases = {size: subject.file.cases[size]() for size in subject.cases}
        tensors = {size: {name: torch.from_numpy(x) for name, x in feeds.items()} for size, feeds in cases.items()}
        example = tensors[subject.cases[0]]
        with lasting_client() as client:
            fast = optimize(model, example, client=client)
            client.offline = True
        new_size = _new_sizes(fast, model, example, subject.other_sizes)
        if left := report(fast).left:
            raise WrongResult(f"{subject.file.title} runs partly in PyTorch: {left[0]}")
        compiled = torch.compile(model, dynamic=False)  # for each size by itself, at which it is fastest
        for size, feeds in tensors.items():
            runs = {OURS: partial(fast, **feeds), "eager": partial(model, **feeds)}
            runs |= {"torch.compile": partial(compiled, **feeds), "ONNX Runtime": partial(session, cases[size])}
            for name, run in runs.items():
                _require(f"{subject.file.title} on {name}", run(), runs["eager"]())
            times = in_turns(runs, rounds=ROUNDS, settle=True)
            yield {
                "case": f"{subject.file.title}, {size}",
                f"{OURS}, ms": 1e3 * times[OURS],
                **{f"× {name}": seconds / times[OURS] for name, seconds in times.items() if name != OURS},
                "a new size, ms": 1e3 * new_size,
            }


def generate(_: Client, weights: str) -> Iterator[Row]:
    """Time greedy decoding, from the prompt to the last token. No token ends the text early."""
    for title, name in DECODERS.items():
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        prompt = dict(AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt"))
        model.generation_config.update(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=None)
        with lasting_client() as client:
            fast = optimize(model, prompt, weights=None if weights == "f32" else weights, client=client)
            runs = {OURS: partial(fast.generate, **prompt), "eager": partial(model.generate, **prompt)}
            tokens, expected = (run() for run in runs.values())
        if tokens.shape != expected.shape or (weights == "f32" and not torch.equal(tokens, expected)):
            raise WrongResult(f"{title} gives other tokens than in eager PyTorch")
        with torch.no_grad():
            text = {"input_ids": expected, "attention_mask": torch.ones_like(expected)}
            ours, eager = (each(**text).logits.argmax(-1) for each in (fast, model))
        times = steady([{who: _seconds(run) for who, run in runs.items()} for _ in range(ROUNDS)])
        yield {
            "model": title,
            **{f"{who}, tokens/s": NEW_TOKENS / seconds for who, seconds in times.items()},
            "× eager": times["eager"] / times[OURS],
            "same next token": f"{(ours == eager).float().mean():.0%}",
        }
