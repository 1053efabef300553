"""Padded batches of real paragraphs. The other runtimes get the same batch, and also each text alone and unpadded."""

import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks import zoo
from benchmarks.loading import first_result
from benchmarks.models import lasting_client, race
from benchmarks.record import OURS, UNPADDED, Row
from benchmarks.startup import new_process
from kernelgen_client import Client, get_num_threads
from kernelgen_client.calling.arguments import Array
from kernelgen_client.onnx import InferenceSession
from kernelgen_service.cli.peers import PEERS, Run, onnx_runtime

ROUNDS = 3  # a padded batch takes the others seconds
MINILM = zoo.MODELS["minilm"]
MEMORY_SHAPES = (1, 512), (16, 512), (256, 512)


class Batch(NamedTuple):
    model: zoo.Model
    padding: str  # "skip" only for a model whose outputs have padded positions
    texts: int
    longest: int  # texts are cut to this many tokens
    padded_to: int | None = None  # by default the longest text's length


BATCHES = [
    Batch(MINILM, "skip", 32, 256),
    Batch(MINILM, "skip", 8, 16, 256),
    Batch(MINILM, "skip", 1, 24, 256),
    Batch(zoo.CLASSIFIER, "keep", 16, 128),
]


def texts(count: int) -> list[str]:
    """A seeded choice of the paragraphs of Python's language reference."""
    every = zoo.paragraphs()
    return [every[index] for index in np.random.default_rng(0).choice(len(every), count)]


def paragraphs(batch: Batch) -> zoo.Feeds:
    """Tokenise the batch's texts. Both models have this vocabulary."""
    tokenizer = zoo.minilm_tokenizer()
    tokenizer.enable_truncation(batch.longest)
    tokenizer.enable_padding(length=batch.padded_to)
    encoded = tokenizer.encode_batch(texts(batch.texts))
    ids = np.array([text.ids for text in encoded])
    mask = np.array([text.attention_mask for text in encoded])
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def padded(run: Run, feeds: zoo.Feeds) -> list[Array]:
    """Run the batch, and return the first output: a row for each text, or else for each real token."""
    result = run(feeds)[0]
    return [result[feeds["attention_mask"] == 1] if result.ndim == 3 else result]


def unpadded(run: Run, feeds: zoo.Feeds) -> list[Array]:
    """Give the same result by running each text alone, without its padding."""
    alone = (
        {name: x[row : row + 1, :length] for name, x in feeds.items()}
        for row, length in enumerate(feeds["attention_mask"].sum(1))
    )
    return [np.concatenate([padded(run, text)[0].copy() for text in alone])]  # a runtime may reuse its output


def measure(_: Client, batches: Sequence[Batch] = BATCHES) -> Iterator[Row]:
    threads = get_num_threads()
    with lasting_client() as client:
        for batch in batches:
            path = batch.model.path()
            session = InferenceSession(path, client=client, padding=batch.padding)
            tokens = paragraphs(batch)
            feeds = {x.name: tokens[x.name] for x in session.get_inputs()}
            peers = {name: prepare(path, threads) for name, prepare in PEERS.items()}
            runs: dict[str, Run] = {OURS: partial(padded, partial(session.run, None))}
            runs |= {name: partial(padded, run) for name, run in peers.items()}
            runs |= {name + UNPADDED: partial(unpadded, run) for name, run in peers.items()}
            judge = partial(padded, onnx_runtime(path, threads, optimise=False))
            mask = feeds["attention_mask"]
            case = f"{batch.model.title}, {len(mask)} × {mask.shape[1]}, {mask.mean():.0%} real"
            yield race(case, runs, judge, feeds, rounds=ROUNDS)


def memory(_: Client, shapes: Sequence[tuple[int, int]] = MEMORY_SHAPES) -> Iterator[Row]:
    """Measure the peak of a new process that opens MiniLM and runs one batch with no padding."""
    path = MINILM.path()
    with lasting_client() as client:  # so that no measured process builds it
        width = InferenceSession(path, client=client).get_outputs()[0].shape[-1]
    assert isinstance(width, int)
    with tempfile.TemporaryDirectory() as folder:
        for shape in shapes:
            ids = np.random.default_rng(0).integers(1000, 20000, shape)
            feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
            _seconds, peak = new_process(first_result(OURS, path, feeds, folder), str(client.cache_dir))
            output = 4 * ids.size * width / 1e6
            yield {"texts": shape[0], "tokens": shape[1], "peak memory, MB": peak, "its output, MB": output}
