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

VOICES = "rhasspy/piper-voices"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def phonemes(text: str, language: str) -> str:
    """Spell the text in IPA, a clause at a time: espeak-ng drops the punctuation, which the voice needs."""
    spelled = []
    for clause, mark in re.findall(r"(.+?)([.,;:!?](?!\S)|$)", " ".join(text.split())):
        output = subprocess.check_output(["espeak-ng", "-q", "--ipa", "-v", language], input=clause, encoding="utf-8")
        words = output.split()
        if words:
            words[-1] += mark
        spelled += words
    return unicodedata.normalize("NFD", " ".join(spelled))


def ids_of(spelled: str, table: dict[str, list[int]]) -> list[int]:
    """Look up the phonemes' ids, between the start and end symbols and separated by the padding symbol."""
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
    spelled = phonemes(options.text, settings["espeak"]["voice"])
    if not spelled:
        parser.error("the text has nothing to say")
    ids = ids_of(spelled, settings["phoneme_id_map"])
    rate = settings["audio"]["sample_rate"]
    scales = [settings["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]

    session = InferenceSession(hf_hub_download(VOICES, VOICE))
    start = time.perf_counter()
    samples = session.run(None, {"input": [ids], "input_lengths": [len(ids)], "scales": scales})[0].ravel()
    print(f"{options.output}: {len(samples) / rate:.1f} s of speech, made in {time.perf_counter() - start:.2f} s")
    with wave.open(options.output, "wb") as file:
        file.setparams((1, 2, rate, len(samples), "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767).astype(np.int16).tobytes())


if __name__ == "__main__":
    main()
