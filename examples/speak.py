"""Speak a text into a WAV file, with one of Piper's voices. The program espeak-ng spells it in phonemes."""

import argparse
import json
import re
import shutil
import subprocess
import time
import unicodedata
import wave
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from kernelgen_client.onnx import InferenceSession

VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def phonemes(text: str, language: str) -> str:
    """A clause at a time, since espeak-ng drops the punctuation, which the voice needs."""
    spelled = []
    for clause, mark in re.findall(r"(.+?)([.,;:!?](?!\S)|$)", " ".join(text.split())):
        output = subprocess.check_output(["espeak-ng", "-q", "--ipa", "-v", language], input=clause, encoding="utf-8")
        spelled += [*output.split()[:-1], *(word + mark for word in output.split()[-1:])]
    return unicodedata.normalize("NFD", " ".join(spelled))


def ids_of(spelled: str, table: dict[str, list[int]]) -> list[int]:
    """Between a start and an end, with padding after each."""
    symbols = "_".join(["^", *(symbol for symbol in spelled if symbol in table), "$"])
    return [number for symbol in symbols for number in table[symbol]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("-o", "--output", default="speech.wav")
    options = parser.parse_args()
    if not shutil.which("espeak-ng"):
        parser.error("espeak-ng is not installed; on Debian, `apt install espeak-ng`")
    settings = json.loads(Path(hf_hub_download(VOICES, f"{VOICE}.json")).read_bytes())
    if not (spelled := phonemes(options.text, settings["espeak"]["voice"])):
        parser.error("the text has nothing to say")
    ids, rate = ids_of(spelled, settings["phoneme_id_map"]), settings["audio"]["sample_rate"]
    scales = [settings["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]

    session, start = InferenceSession(hf_hub_download(VOICES, VOICE)), time.perf_counter()
    samples = session.run(None, {"input": [ids], "input_lengths": [len(ids)], "scales": scales})[0].ravel()
    print(f"{options.output}: {len(samples) / rate:.1f} s of speech, made in {time.perf_counter() - start:.2f} s")
    with wave.open(options.output, "wb") as file:
        file.setparams((1, 2, rate, len(samples), "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767).astype(np.int16).tobytes())


if __name__ == "__main__":
    main()
