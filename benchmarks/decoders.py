"""A 4-bit decoder's prompt and tokens, in turns with ONNX Runtime GenAI and llama.cpp; and its memory."""

import itertools
import json
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import read, zoo
from benchmarks.models import lasting_client
from benchmarks.problem import WrongResult
from benchmarks.record import OURS, Row
from benchmarks.startup import new_process
from kernelgen_client import Client, get_num_threads
from kernelgen_client.calling.arguments import Array
from kernelgen_client.contract.caches import row_bytes
from kernelgen_client.models.stream import Stream
from kernelgen_client.onnx import InferenceSession
from kernelgen_client.timing import in_turns, steady, wait_for_idle
from kernelgen_service.cli.peers import difference, onnx_runtime

Append = Callable[[Array], Any]  # tokens to a text. Ours gives the logits
Start = Callable[[], Append]  # a new text

PROMPTS = (128, 1024)
LONG = 4000
TOKENS = 32
ROUNDS = 3
CONTEXT = max(PROMPTS) + TOKENS + 1
TOLERANCE = 0.1  # both runtimes round activations to 8 bits, each in its own way
CHAT = """
stream = InferenceSession({model!r}).stream()
for length in [{prompt}] + [1] * {tokens}:
    mask = numpy.ones((1, stream.length + length), int)
    stream.run(None, {{"input_ids": mask[:, :length], "attention_mask": mask}})
"""
IMPORTS = "import numpy\nfrom kernelgen_client.onnx import InferenceSession\n"
RESIDENT = "print(open('/proc/self/status').read().split('VmRSS:')[1].split()[0]); raise SystemExit"


def measure(_: Client) -> Iterator[Row]:
    path = zoo.DECODER.path()
    threads = get_num_threads()
    with lasting_client() as client:
        session = InferenceSession(path, client=client)
    starts: dict[str, Start] = {OURS: partial(_ours, session), "ONNX Runtime GenAI": _genai(path, threads)}
    starts["llama.cpp"] = _llama_cpp(path, threads, flash=False)
    starts["llama.cpp, flash attention"] = _llama_cpp(path, threads, flash=True)
    text = zoo.prose(path, CONTEXT)[0]
    _check(starts[OURS](), path, text)
    for length in PROMPTS:
        rounds = [{name: _seconds(start, text, length) for name, start in starts.items()} for _ in range(ROUNDS)]
        for part, case in enumerate((f"a prompt of {length:,}", f"after {length:,}")):
            times = steady([{name: both[part] for name, both in each.items()} for each in rounds])
            yield {"case": case} | {name: 1e6 * each for name, each in times.items()}


def _check(append: Append, path: Path, text: Array) -> None:
    judge = onnx_runtime(path, 1)
    for start, end in itertools.pairwise((0, 40, 41, 42, 50)):
        expected = judge(zoo.first_feeds(path, text[:end]))[:1]
        off = difference(append(text[start:end]), expected)
        if off > TOLERANCE:
            raise WrongResult(f"the logits after {end} tokens are off by {off:.2g}")


def _seconds(start: Start, text: Array, length: int) -> tuple[float, float]:
    """Return the seconds for each token of the prompt, and for each token after it."""
    wait_for_idle()
    append = start()
    began = time.perf_counter()
    append(text[:length])
    middle = time.perf_counter()
    for place in range(length, length + TOKENS):
        append(text[place : place + 1])
    return (middle - began) / length, (time.perf_counter() - middle) / TOKENS


def _ours(session: InferenceSession) -> Append:
    return partial(_appended, session.stream())


def _appended(stream: Stream, tokens: Array) -> list[Array]:
    mask = np.ones((1, stream.length + len(tokens)), np.int64)
    return stream.run(None, {"input_ids": tokens[None], "attention_mask": mask})


def _genai(path: Path, threads: int) -> Start:
    import onnxruntime_genai as genai

    config = genai.Config(str(path.parent))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)
    options = genai.GeneratorParams(model)
    options.set_search_options(max_length=CONTEXT)
    return lambda: genai.Generator(model, options).append_tokens


def _llama_cpp(path: Path, threads: int, flash: bool) -> Start:
    from llama_cpp import Llama

    file = path.with_suffix(".gguf")
    if not file.exists():
        _write_gguf(json.loads((path.parent / "config.json").read_text("utf-8")), file.with_suffix(".unfinished"))
        file.with_suffix(".unfinished").rename(file)
    model = Llama(str(file), n_ctx=CONTEXT, n_threads=threads, n_threads_batch=threads, flash_attn=flash, verbose=False)

    def start() -> Append:
        model.reset()
        return lambda tokens: model.eval(tokens.tolist())

    return start


def _write_gguf(settings: dict[str, Any], file: Path) -> None:
    """Write a Q4_0 model of the same shape. Its time does not depend on its weights, so they are random."""
    import gguf

    from benchmarks.llama_cpp_peer import write_gguf

    width, inner, layers = (settings[name] for name in ("hidden_size", "intermediate_size", "num_hidden_layers"))
    keys = width // settings["num_attention_heads"] * settings["num_key_value_heads"]
    rows = {"attn_q": width, "attn_k": keys, "attn_v": keys, "attn_output": width, "ffn_gate": inner, "ffn_up": inner}
    layer = {name: [count, width] for name, count in rows.items()}
    layer |= {"ffn_down": [width, inner], "attn_norm": [width], "ffn_norm": [width]}
    shapes = {f"blk.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    random = np.random.default_rng(0)
    tensors = []
    for name, shape in (shapes | {"token_embd": [settings["vocab_size"], width], "output_norm": [width]}).items():
        kind = "Q4_0" if len(shape) > 1 else "F32"
        values = 0.05 * random.standard_normal(shape, np.float32)
        tensors.append((f"{name}.weight", gguf.quantize(values, gguf.GGMLQuantizationType[kind]), kind))
    write_gguf(settings, tensors, file)


def resources(_: Client) -> Iterator[Row]:
    """The bytes that a token must read are the weights and the cache, and they are also all that must be resident."""
    path = zoo.DECODER.path()
    with lasting_client() as client:
        session = InferenceSession(path, client=client)
        folder = str(client.cache_dir)
    token_bytes = sum(4 * x.shape[1] * x.shape[3] for x in zoo.first_feeds(path, np.zeros(1)).values() if x.ndim == 4)
    weights = path.with_suffix(".onnx.data").stat().st_size
    text = zoo.prose(path, CONTEXT)[0]
    idle = statistics.median(new_process(IMPORTS + RESIDENT, folder)[1] for _ in range(ROUNDS))
    for length in PROMPTS:
        size = weights + length * token_bytes
        stream = session.stream()
        feeds = [
            {"input_ids": text[None, a:b], "attention_mask": np.ones((1, b), int)}
            for a, b in ((0, length), (length, length + 1))
        ]
        stream.run(None, feeds[0])
        words = read.buffer(size)
        times = in_turns({"token": partial(_again, stream, length, feeds[1]), "read": read.fastest(words)})
        chat = CHAT.format(model=str(path), prompt=length - TOKENS, tokens=TOKENS)
        resident = new_process(IMPORTS + chat + RESIDENT, folder)[1] - idle
        yield {
            "tokens": length,
            "weights and cache, MB": size / 1e6,
            "resident, MB": resident,
            "their ratio": resident * 1e6 / size,
            "a token reads, GB/s": size / times["token"] / 1e9,
            "% of a plain read": 100 * times["read"] / times["token"],
        }


def _again(stream: Any, length: int, feeds: zoo.Feeds) -> None:
    stream.truncate(length)
    stream.run(None, feeds)


def caches(_: Client) -> Iterator[Row]:
    """A token in a long context with each type of KV cache, and how far its logits are from those with f32."""
    path = zoo.DECODER.path()
    text = zoo.prose(path, LONG + TOKENS)[0]
    last = LONG + TOKENS - 1
    feeds = {"input_ids": text[None, last:], "attention_mask": np.ones((1, last + 1), int)}
    settings = json.loads((path.parent / "genai_config.json").read_text("utf-8"))["model"]["decoder"]
    heads = 2 * settings["num_hidden_layers"] * settings["num_key_value_heads"] * last
    size = settings["head_size"]
    sizes = {"f32": heads * 4 * size, "f16": heads * 2 * size, "s8": heads * row_bytes(size)}
    calls, logits = {}, {}
    for cache in sizes:
        with lasting_client() as client:
            stream = InferenceSession(path, client=client, cache=cache).stream()
        ends = range(LONG, last + 2)
        logits[cache] = np.array([_appended(stream, text[stream.length : end])[0].ravel() for end in ends])
        calls[cache] = partial(_again, stream, last, feeds)
    weights = path.with_suffix(".onnx.data").stat().st_size
    words = read.buffer(weights + sizes["f32"])
    times = in_turns({**calls, "read": read.fastest(words)})
    for cache, size in sizes.items():
        error = np.linalg.norm(logits[cache] - logits["f32"]) / np.linalg.norm(logits["f32"])
        yield {
            "cache": cache,
            "its MB": size / 1e6,
            "a token, ms": 1e3 * times[cache],
            "speedup": times["f32"] / times[cache],
            "% of a plain read": 100 * (weights + size) / words.nbytes * times["read"] / times[cache],
            "logits' error, %": 100 * float(error),
        }
