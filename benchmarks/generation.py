"""SmolLM2 from its folder in 4 bits, in turns with llama.cpp's own Q4_0 conversion of the same weights."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from timeit import timeit
from typing import Any

import numpy as np

from benchmarks import zoo
from benchmarks.models import lasting_client
from benchmarks.problem import WrongResult
from benchmarks.record import OURS, Row, Unavailable
from kernelgen_client import Client, get_num_threads, host_targets
from kernelgen_client.calling.arguments import Array
from kernelgen_client.generation.sampling import Sampler, log_sum_exp
from kernelgen_client.generation.settings import GenerationSettings
from kernelgen_client.onnx import InferenceSession
from kernelgen_client.timing import steady, wait_for_idle

OPTIONS = {"weights": "u4", "cache": "f16"}  # llama.cpp's cache is f16 too
TOKENS = 8  # in a round
ROUNDS = 5
SCORED = 256  # tokens of each of four texts
DRAWS = 300
LONG = 1000  # a longer prompt is timed only once
WORST_PERPLEXITY = 1.2  # ours over llama.cpp's


def checkpoint(repository: str, files: Sequence[str] = ("*.json", "*.txt", "model.safetensors")) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, allow_patterns=list(files)))
    except OSError as error:
        raise Unavailable(f"{repository} cannot be fetched: {error}") from error


def made_once(name: str, write: Callable[[Path], object]) -> Path:
    """A peer's file or folder among the benchmarks' models. It gets its name only when it is complete."""
    path = zoo.folder() / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(f"unfinished-{name}")
        write(unfinished)
        unfinished.rename(path)
    return path


def compiled(folder: Path, name: str, options: Mapping[str, str]) -> Path:
    """Compiles anew, since the file holds code. Another process does it, so that PyTorch's threads stay out of ours."""
    path = zoo.folder() / f"{name}.kgm"
    flags = [f"--{option}={value}" for option, value in options.items()]
    command = [str(Path(sys.executable).with_name("kernelgen")), "compile", str(folder), "-o", str(path), *flags]
    with lasting_client() as client:
        environment = os.environ | {"KERNELGEN_CACHE_DIR": str(client.cache_dir)}
    subprocess.run([*command, "--target", host_targets()[0]], check=True, stdout=subprocess.DEVNULL, env=environment)
    return path


class OurConversations:
    """They have the methods of `LlamaConversations`."""

    def __init__(self, session: InferenceSession, count: int) -> None:
        self._session = session
        self._streams = [session.stream() for _ in range(count)]

    def truncate(self, length: int) -> None:
        for stream in self._streams:
            stream.truncate(length)

    def append(self, texts: Sequence[Array], kept: int = 1) -> Array:
        feeds = [{"input_ids": text[None], "logits_to_keep": np.arange(-kept, 0)} for text in texts]
        return np.concatenate([logits[0] for (logits,) in self._session.run_streams(self._streams, ["logits"], feeds)])


class Contest:
    """One size of SmolLM2, loaded in both."""

    def __init__(self, size: str) -> None:
        from benchmarks import llama_cpp_peer

        self.name = f"SmolLM2-{size}"
        self._folder = checkpoint(f"HuggingFaceTB/{self.name}-Instruct")
        ours = compiled(self._folder, self.name, OPTIONS)
        theirs = made_once(f"{self.name}.gguf", partial(llama_cpp_peer.convert, self._folder))
        self._megabytes = {OURS: ours.stat().st_size / 1e6, "llama.cpp": theirs.stat().st_size / 1e6}
        with lasting_client() as client:
            self._session = InferenceSession(ours, client=client, verify=False)
        self._theirs = partial(llama_cpp_peer.LlamaConversations, llama_cpp_peer.load(theirs))

    @contextmanager
    def _contenders(self, count: int, longest: int) -> Iterator[dict[str, Any]]:
        with ExitStack() as stack:
            contenders: dict[str, Any] = {OURS: OurConversations(self._session, count)}
            for name, flash in (("llama.cpp", False), ("llama.cpp, flash attention", True)):
                contenders[name] = stack.enter_context(closing(self._theirs(count, longest, get_num_threads(), flash)))
            yield contenders

    def quality(self) -> Row:
        texts = zoo.prose(self._folder / "config.json", SCORED + 1)
        row: Row = {"model": self.name}
        with self._contenders(1, SCORED) as contenders:
            for name, size in self._megabytes.items():
                row |= {f"{name}, MB": size, f"{name}, perplexity": _perplexity(contenders[name], texts)}
        if not row[f"{OURS}, perplexity"] < WORST_PERPLEXITY * row["llama.cpp, perplexity"]:
            raise WrongResult(f"the perplexity is far above llama.cpp's: {row}")
        return row

    def speeds(self, count: int, length: int) -> Iterator[Row]:
        """The total rate of `count` conversations: in their prompts of that length, and after those."""
        prose = zoo.prose(self._folder / "config.json", length + TOKENS + count)
        texts = [prose[number % len(prose), number:] for number in range(count)]
        prompts = [[text[:length] for text in texts]]
        tokens = [[text[place : place + 1] for text in texts] for place in range(length, length + TOKENS)]
        with self._contenders(count, length + TOKENS) as contenders:
            for contender in contenders.values():  # this brings the weights into memory
                contender.append(tokens[0])
            reading = _rates(contenders, 0, prompts, 3 if count * length < LONG else 1)
            if count == 1:
                yield _row(f"{self.name}, a prompt of {length:,}", reading)
            title = self.name if count == 1 else f"{self.name}, {count} conversations"
            yield _row(f"{title}, after {length:,}", _rates(contenders, length, tokens, ROUNDS))


def _rates(contenders: Mapping[str, Any], past: int, calls: Sequence[Sequence[Array]], rounds: int) -> Row:
    def seconds(contender: Any) -> float:
        contender.truncate(past)
        wait_for_idle()
        start = time.perf_counter()
        for texts in calls:
            contender.append(texts)
        return time.perf_counter() - start

    tokens = sum(len(text) for texts in calls for text in texts)
    times = steady([{name: seconds(each) for name, each in contenders.items()} for _ in range(rounds)])
    return {name: tokens / each for name, each in times.items()}


def _row(case: str, rates: Row) -> Row:
    best = max(rate for name, rate in rates.items() if name != OURS)
    return {"tokens a second": case} | rates | {"× its speed": rates[OURS] / best}


def _perplexity(contender: Any, texts: Array) -> float:
    losses = []
    for text in texts:
        contender.truncate(0)
        logits = contender.append([text[:-1]], len(text) - 1)
        losses += [log_sum_exp(row) - row[token] for row, token in zip(logits, text[1:], strict=True)]
    return float(np.exp(np.mean(losses)))


def measure(_: Client, size: str) -> Iterator[Row]:
    contest = Contest(size)
    for count, length in ((1, 128), (1, 4000), (8, 128)):
        yield from contest.speeds(count, length)


def quality(_: Client, size: str) -> Iterator[Row]:
    yield Contest(size).quality()


def sampling(_: Client) -> Iterator[Row]:
    """The microseconds to choose a token. The scores fall with their rank, as a language model's do."""
    choices: dict[str, dict[str, Any]] = {
        "greedy": {},
        "top-k 50, top-p 0.9": {"do_sample": True, "top_p": 0.9, "temperature": 0.8},
        "top-p 0.9 alone": {"do_sample": True, "top_k": 0, "top_p": 0.9, "temperature": 0.8},
        "min-p 0.05 alone": {"do_sample": True, "top_k": 0, "min_p": 0.05, "temperature": 0.8},
    }
    for size in (49_152, 151_936, 262_144):
        scores = np.random.default_rng(0).permutation(-1.2 * np.log(np.arange(1, size + 1))).astype(np.float32)
        samplers = {name: Sampler(GenerationSettings(seed=0, **settings)) for name, settings in choices.items()}
        yield {"vocabulary": size} | {
            f"{name}, µs": 1e6 * timeit(partial(sampler.choose, scores), number=DRAWS) / DRAWS
            for name, sampler in samplers.items()
        }
