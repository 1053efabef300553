"""What `weights=` costs a small language model in quality, beside ONNX Runtime's own 4-bit file."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import zoo
from benchmarks.models import lasting_client
from benchmarks.record import Row
from kernelgen_client import Client, get_num_threads
from kernelgen_client.calling.arguments import Array
from kernelgen_client.onnx import InferenceSession
from kernelgen_service.cli.peers import Run, onnx_runtime

LENGTH = 512
CHOICES: dict[str, dict[str, object]] = {
    '`"s8"`': {"dtype": "s8"},
    '`"s8"`, activations kept': {"dtype": "s8", "quantize": False},
    '`"u4"`': {"dtype": "u4"},
    '`"u4"`, not mixed': {"dtype": "u4", "mixed": False},
}


def measure(_: Client) -> Iterator[Row]:
    exact = zoo.DECODER_F32.path()
    theirs = zoo.DECODER_ALL_LOGITS.path()
    texts = zoo.prose(exact, LENGTH)
    reference = chances_of(onnx_runtime(exact, get_num_threads()), exact, texts)

    def row(name: str, size: int, chances: Array) -> Row:
        return {"weights": name, "MB": size / 1e6} | quality(chances, reference, texts)

    yield row("f32", _file_size(exact), reference)
    with lasting_client() as client:
        for name, choice in CHOICES.items():
            session = InferenceSession(exact, client=client, weights=choice)
            (program,) = session.variants.programs.values()
            size = program.new_frame().words[program.model["memory"]["arena"]]
            yield row(name, size, chances_of(partial(session.run, ["logits"]), exact, texts))
    yield row(
        "ONNX Runtime's 4-bit file",
        _file_size(theirs),
        chances_of(onnx_runtime(theirs, get_num_threads()), theirs, texts),
    )


def quality(chances: Array, reference: Array, texts: Array) -> Row:
    return {
        "perplexity": float(np.exp(-np.take_along_axis(chances, texts[:, 1:, None], 2).mean())),
        "same next token, %": 100 * float((chances.argmax(2) == reference.argmax(2)).mean()),
        "KL divergence": f"{max((np.exp(reference) * (reference - chances)).sum(2, np.float64).mean(), 0):.2g}",
    }


def _file_size(path: Path) -> int:
    return path.with_suffix(".onnx.data").stat().st_size


def chances_of(run: Run, path: Path, texts: Array) -> Array:
    """Return the log-probabilities of each next token."""
    logits = np.concatenate([run(zoo.first_feeds(path, text[:-1]))[0] for text in texts])
    logits -= logits.max(2, keepdims=True)
    return np.asarray(logits - np.log(np.exp(logits).sum(2, keepdims=True)))
