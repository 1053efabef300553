"""Transcribe an audio or video file of any length, with a Whisper that `kernelgen compile` has written."""

import argparse
import sys

import av
import numpy as np

from kernelgen_client import KernelgenError
from kernelgen_client.generation import TextGenerator


def read_audio(path: str, rate: int) -> np.ndarray:
    """Decode the file's first audio track to one channel of floats at that rate."""
    resampler = av.AudioResampler("s16", "mono", rate)
    with av.open(path) as file:
        if not file.streams.audio:
            sys.exit(f"{path} has no sound")
        frames = [each for frame in file.decode(audio=0) for each in resampler.resample(frame)]
    frames += resampler.resample(None)  # what it still holds
    return np.concatenate([np.zeros(0, np.int16), *(frame.to_ndarray()[0] for frame in frames)]) / np.float32(32768)


def transcribe(options: argparse.Namespace) -> None:
    model = TextGenerator(options.model, language=options.language, num_beams=options.beams)
    if not model.sampling_rate:
        sys.exit(f"{options.model} is not a speech model")
    for piece in model.stream(read_audio(options.audio, model.sampling_rate)):
        print(piece, end="", flush=True)
    print()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a .kgm file")
    parser.add_argument("audio")
    parser.add_argument("--language", help="a code such as en; by default it is detected")
    parser.add_argument("--beams", type=int, default=1)
    try:
        transcribe(parser.parse_args())
    except (KernelgenError, OSError, av.FFmpegError) as error:
        sys.exit(str(error))
