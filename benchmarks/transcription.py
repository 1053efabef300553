"""Whisper from its folder, in turns with faster-whisper on its own conversion of the same weights."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from timeit import timeit
from typing import Any

import numpy as np
from faster_whisper import WhisperModel, decode_audio

from benchmarks.generation import checkpoint, compiled, made_once
from benchmarks.models import lasting_client
from benchmarks.record import OURS, Row
from benchmarks.startup import new_process
from kernelgen_client import Client, get_num_threads
from kernelgen_client.calling.arguments import Array
from kernelgen_client.generation import TextGenerator
from kernelgen_client.onnx import InferenceSession
from kernelgen_client.timing import steady, wait_for_idle

PEER = "faster-whisper"
ROUNDS = 3
TYPES: dict[str, tuple[dict[str, str], str]] = {"f32": ({}, "float32"), "8 bits": ({"weights": "s8"}, "int8")}
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SPOKEN = (
    "The morning train left the station a few minutes late, and most of the people on board were reading the news. "
    "Outside, the fields were still covered with snow. A young woman asked her neighbour how long the journey would "
    "take, and he told her that they should arrive before noon."
)
# Like ours, it then decodes one window once, with no timestamps, and suppresses the tokens that the model names.
PEER_OPTIONS = {"language": "en", "temperature": 0, "without_timestamps": True, "condition_on_previous_text": False}
OUR_START = """
import numpy
from kernelgen_client.generation import TextGenerator
TextGenerator({model!r}).generate(numpy.load({audio!r}), language="en")
"""
PEER_START = """
import numpy
from faster_whisper import WhisperModel
model = WhisperModel({model!r}, compute_type={kind!r}, cpu_threads={threads})
list(model.transcribe(numpy.load({audio!r}), beam_size=1, **{options!r})[0])
"""


def _speak(path: Path) -> None:
    """A Piper voice says the text. Its noise is off, so every run hears the same."""
    voice = checkpoint("rhasspy/piper-voices", [VOICE, f"{VOICE}.json"]) / VOICE
    options = ["--model", str(voice), "--output-file", str(path), "--noise-scale", "0", "--noise-w-scale", "0"]
    subprocess.run([sys.executable, "-m", "piper", *options], input=SPOKEN, text=True, check=True)


def _convert(folder: Path, path: Path) -> None:
    options = ["--model", str(folder), "--output_dir", str(path), "--force", "--copy_files", "tokenizer.json"]
    subprocess.run([sys.executable, "-m", "ctranslate2.converters.transformers", *options], check=True)


def _ours(generator: TextGenerator, audio: Array, beams: int) -> str:
    return generator.generate(audio, language="en", num_beams=beams).text.strip()


def _theirs(model: Any, audio: Array, beams: int) -> str:
    segments, _ = model.transcribe(audio, beam_size=beams, **PEER_OPTIONS)
    return "".join(segment.text for segment in segments).strip()


def _row(case: str, calls: dict[str, Callable[[], object]]) -> Row:
    def seconds(call: Callable[[], object]) -> float:
        wait_for_idle()
        return timeit(call, number=1)

    times = steady([{name: seconds(call) for name, call in calls.items()} for _ in range(ROUNDS)])
    return {"case": case} | {f"{name}, s": x for name, x in times.items()} | {"× its speed": times[PEER] / times[OURS]}


def measure(_: Client, size: str, *types: str) -> Iterator[Row]:
    folder = checkpoint(f"openai/whisper-{size}")
    audio = decode_audio(str(made_once("spoken.wav", _speak)))
    converted = str(made_once(f"whisper-{size}-ct2", partial(_convert, folder)))
    threads = get_num_threads()
    for title in types or TYPES:
        options, kind = TYPES[title]
        name = f"Whisper-{size}, {title}"
        path = str(compiled(folder, f"whisper-{size}-{kind}", options))
        with lasting_client() as client, tempfile.NamedTemporaryFile(suffix=".npy") as saved:
            generator = TextGenerator(InferenceSession(path, client=client))
            model = WhisperModel(converted, compute_type=kind, cpu_threads=threads)
            for search, beams in (("greedy", 1), ("5 beams", 5)):
                calls: dict[str, Callable[[], object]] = {
                    OURS: partial(_ours, generator, audio, beams),
                    PEER: partial(_theirs, model, audio, beams),
                }
                is_same = calls[OURS]() == calls[PEER]()
                yield _row(f"{name}, {search}", calls) | {"same text": "yes" if is_same else "no"}
            np.save(saved.name, audio)
            programs = {
                OURS: OUR_START.format(model=path, audio=saved.name),
                PEER: PEER_START.format(
                    model=converted, kind=kind, threads=threads, audio=saved.name, options=PEER_OPTIONS
                ),
            }
            starts: dict[str, Callable[[], object]] = {
                who: partial(new_process, code, str(client.cache_dir)) for who, code in programs.items()
            }
            yield _row(f"{name}, a new process", starts)
