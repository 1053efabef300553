"""What each level costs: whole models' errors, nearest neighbours, a reranker's order, and a decoder's perplexity.

A level's arithmetic differs by target, so each row names its own. One that this host lacks is emulated.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import compression, zoo
from benchmarks.emulation import Emulating
from benchmarks.levels import PROMISES
from benchmarks.record import Row
from kernelgen_client import Client, get_num_threads, host_targets
from kernelgen_client.calling.arguments import Array
from kernelgen_client.onnx import InferenceSession
from kernelgen_client.tolerance.measures import relative_error
from kernelgen_service.cli.peers import Run, difference, onnx_runtime

PARAGRAPHS, NEIGHBOURS, CANDIDATES, BEST = 400, 10, 20, 5
SAMPLES = 8  # further paragraphs, for the tolerance
LONGEST_TEXT, DECODED = 128, 256  # tokens
_VNNI = "avx2_vnni"
_SIZES = {"minilm": "1 × 128 tokens"}  # where a model's first case is too short to round its attention


class Setting(NamedTuple):
    name: str
    target: str
    options: Mapping[str, Any]


_LEVELS = [
    Setting(f'`"{level}"`', target, {"precision": level})
    for level, target in (("high", _VNNI), ("medium", _VNNI), ("medium", "amx"), ("low", _VNNI), ("low", "avx2"))
]
_SETTINGS = [*_LEVELS, Setting('`weights="s8"`', _VNNI, {"weights": "s8"})]
QUESTIONS = (  # written by a model
    "how are exceptions handled in a try statement",
    "what does the with statement do",
    "how do I format a number in a string",
    "when is an object garbage collected",
    "how are names resolved in nested functions",
    "what is a metaclass",
    "how does slicing a sequence work",
    "how do I set a breakpoint in the debugger",
    "how are default parameter values evaluated",
    "which objects can be dictionary keys",
    "how does import find a module",
    "what does a generator function return",
    "how are two sequences compared",
    "how do I split a string at a separator",
    "what is the precedence of the power operator",
)


def _contenders(client: Client, path: Path, settings: Sequence[Setting]) -> Iterator[tuple[Row, Run]]:
    """Yields the first columns of each row, and its model. Only one is in memory at a time."""
    for name, target, options in settings:
        if target in host_targets():
            session = InferenceSession(path, client=client, target=target, **options)
            where = f"`{target}`"
        else:
            session = InferenceSession(path, client=Emulating(target, cache_dir=client.cache_dir), **options)
            where = f"`{target}`, emulated"
        yield {"setting": name, "target": where}, partial(session.run, None)


def _exact(path: Path) -> Run:
    return onnx_runtime(path, get_num_threads())


def _feeds(texts: Sequence[str | tuple[str, str]]) -> list[zoo.Feeds]:
    """One call for each text or pair. The embedder and the reranker have one vocabulary."""
    tokenizer = zoo.minilm_tokenizer()
    tokenizer.no_padding()
    tokenizer.enable_truncation(LONGEST_TEXT)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    encoded = tokenizer.encode_batch(list(texts))
    return [{name: np.array([getattr(text, field)]) for name, field in fields.items()} for text in encoded]


def _percent(share: Any) -> str:
    return f"{100 * np.mean(share):.1f}"


def shared_among_best(scores: Array, expected: Array, count: int) -> Array:
    """For each row, the share of its `count` highest expected scores that are among its own highest."""
    own, wanted = (np.argsort(-x, kind="stable")[:, :count] for x in (scores, expected))
    return np.asarray((own[:, :, None] == wanted[:, None]).any(2).mean(1))


def pairs_in_order(scores: Array, expected: Array) -> Array:
    """For each pair in a row whose expected scores differ, whether it keeps its order."""
    own, wanted = (x[:, :, None] - x[:, None] for x in (scores, expected))
    return np.asarray(own[wanted > 0] > 0)


def errors(client: Client, models: Iterable[zoo.Model] = zoo.MODELS.values()) -> Iterator[Row]:
    """Yields a row for each model, with a column for each level and target."""
    for model in models:
        path = model.path()
        size = _SIZES.get(model.name, next(iter(model.cases)))
        feeds = model.cases[size]()
        expected = _exact(path)(feeds)
        row = {"model": f"{model.title}, {size}"}
        for setting, (columns, run) in zip(_LEVELS, _contenders(client, path, _LEVELS), strict=True):
            error = difference(run(feeds), expected)
            is_kept = error <= PROMISES[setting.options["precision"]]
            row[f"{setting.name} on {columns['target']}"] = f"{error:.1e}" if is_kept else f"**{error:.1e}**"
        yield row


def neighbours(client: Client) -> Iterator[Row]:
    """Embeds paragraphs with MiniLM, by the mean of their tokens, and compares their nearest neighbours with f32's."""
    texts = list(dict.fromkeys(zoo.paragraphs()))
    chosen = np.random.default_rng(0).choice(len(texts), PARAGRAPHS + SAMPLES, replace=False)
    feeds = _feeds([texts[index] for index in chosen])

    def embedded(run: Run) -> tuple[Array, Array]:
        vectors = np.array([run(feed)[0][0].mean(0) for feed in feeds[:PARAGRAPHS]], np.float64)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors, vectors @ vectors.T - 2 * np.eye(PARAGRAPHS)  # no paragraph is its own neighbour

    path = zoo.MODELS["minilm"].path()
    expected_vectors, expected = embedded(_exact(path))

    def figures(run: Run) -> Row:
        vectors, similarities = embedded(run)
        return {
            "error": f"{relative_error(vectors, expected_vectors):.1e}",
            "same nearest, %": _percent(shared_among_best(similarities, expected, 1)),
            f"of the {NEIGHBOURS} nearest kept, %": _percent(shared_among_best(similarities, expected, NEIGHBOURS)),
        }

    mixed = Setting("`tolerance=0.01`", _VNNI, {"tolerance": 0.01, "samples": feeds[PARAGRAPHS:]})
    for row, run in _contenders(client, path, [*_SETTINGS, mixed]):
        yield row | figures(run)
    yield {"setting": "the int8 file, on ONNX Runtime", "target": ""} | figures(_exact(zoo.IN_INT8["minilm"].path()))


def _candidates(question: str, texts: Sequence[str]) -> list[str]:
    """The paragraphs that have the most of the question's longer words."""
    return sorted(texts, key=lambda text: -len(_words(question) & _words(text)))[:CANDIDATES]


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w{4,}", text.lower()))


def reranker(client: Client) -> Iterator[Row]:
    """Scores each question's candidates with a cross-encoder, and compares their order with f32's."""
    texts = list(dict.fromkeys(zoo.paragraphs()))
    feeds = _feeds([(question, text) for question in QUESTIONS for text in _candidates(question, texts)])

    def scored(run: Run) -> Array:
        return np.array([run(feed)[0].item() for feed in feeds]).reshape(len(QUESTIONS), CANDIDATES)

    path = zoo.RERANKER.path()
    expected = scored(_exact(path))
    for row, run in _contenders(client, path, _SETTINGS):
        scores = scored(run)
        yield row | {
            "error": f"{relative_error(scores, expected):.1e}",
            "same best, %": _percent(shared_among_best(scores, expected, 1)),
            f"of the best {BEST} kept, %": _percent(shared_among_best(scores, expected, BEST)),
            "pairs in order, %": f"{100 * pairs_in_order(scores, expected).mean():.2f}",
        }


def perplexity(client: Client) -> Iterator[Row]:
    path = zoo.DECODER_F32.path()
    texts = zoo.prose(path, DECODED)
    expected = compression.chances_of(_exact(path), path, texts)
    yield {"setting": "f32, on ONNX Runtime", "target": ""} | compression.quality(expected, expected, texts)
    for row, run in _contenders(client, path, _SETTINGS):
        yield row | compression.quality(compression.chances_of(run, path, texts), expected, texts)
