"""Transcription against Transformers' Whisper, on a tiny seeded model whose window is one second."""

import numpy as np
import pytest

from kernelgen_client import ArgumentError
from kernelgen_client.generation import TextGenerator
from kernelgen_client.generation.assets import ModelAssets
from kernelgen_client.generation.spectrogram import Spectrogram
from kernelgen_client.hub import compile_pretrained
from support import compiled, needs, pretrained

RATE = 16000
FIRST_TIMESTAMP = 45
SETTINGS = {
    "eos_token_id": 36, "pad_token_id": 36, "bos_token_id": 36, "decoder_start_token_id": 37, "max_length": 32,
    "lang_to_id": {"<|en|>": 38, "<|de|>": 39, "<|fr|>": 40}, "task_to_id": {"translate": 41, "transcribe": 42},
    "no_timestamps_token_id": 44, "forced_decoder_ids": [[1, None], [2, 42]], "is_multilingual": True,
    "suppress_tokens": [3, 4, *range(37, 44)], "begin_suppress_tokens": [5, 36], "max_initial_timestamp_index": 5,
}  # fmt: skip


def extractor():
    return needs.module("transformers").WhisperFeatureExtractor(feature_size=8, chunk_length=1)


def sound(seconds):
    random = np.random.default_rng(int(10 * seconds))
    count = int(seconds * RATE)
    loudness = np.repeat(random.random(count // 1600 + 1) ** 4, 1600)[:count]
    return (0.3 * loudness * random.standard_normal(count)).astype(np.float32)


def features_of(audio):
    whole = {"truncation": False, "padding": "longest"} if len(audio) > RATE else {}
    return extractor()(audio, sampling_rate=RATE, return_tensors="pt", **whole).input_features


@pytest.mark.parametrize("seconds", [0.001, 0.43, 0.995, 1, 11.27])
def test_the_spectrogram(seconds, tmp_path):
    np.save(tmp_path / "filters.npy", extractor().mel_filters.astype(np.float32))
    files = {"preprocessor_config.json": extractor().to_json_string().encode()}
    spectrogram = Spectrogram(ModelAssets(files | {"mel_filters.npy": (tmp_path / "filters.npy").read_bytes()}))
    np.testing.assert_allclose(spectrogram.of(sound(seconds)), features_of(sound(seconds))[0], atol=2e-5)
    for bad in ("speech.wav", np.zeros((9, 2)), np.zeros(9, np.int16), [0.0, np.nan]):
        with pytest.raises(ArgumentError, match="one channel of audio at 16000 Hz"):
            spectrogram.samples_of(bad)


@pytest.fixture(scope="module")
def whispers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    kind, settings = pretrained.TRANSLATORS["whisper"]
    model = pretrained.tiny(kind, settings | {"max_source_positions": 50})
    weights = model.proj_out.weight.data
    weights[FIRST_TIMESTAMP:] *= 0.1  # or else their sum would always beat the text
    weights[:FIRST_TIMESTAMP] *= 4
    model.generation_config = needs.module("transformers").GenerationConfig(**SETTINGS)
    model.save_pretrained(folder)
    extractor().save_pretrained(folder)
    compile_pretrained(folder, folder / "model.kgm", client=compiled.Signing(), targets=compiled.BEST)
    return TextGenerator(compiled.opened(folder / "model.kgm")), model


@pytest.mark.thorough
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("options", [{}, {"language": "de"}, {"task": "translate"}, {"language": "<|fr|>"}], ids=str)
def test_a_short_recording(whispers, beams, options):
    ours, theirs = whispers
    no_timestamps = [*SETTINGS["suppress_tokens"], *range(FIRST_TIMESTAMP, pretrained.VOCABULARY)]
    options = options | {"num_beams": beams, "suppress_tokens": no_timestamps}
    expected = theirs.generate(features_of(sound(0.7)), return_dict_in_generate=True, **options).sequences[0].tolist()
    result = ours.generate(sound(0.7), **options)
    assert result.tokens == expected[4:]
    assert SETTINGS["lang_to_id"][f"<|{result.language}|>"] == expected[1]


@pytest.mark.thorough
@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("seconds", [0.8, 2.5, 4.1])
def test_timestamps_and_long_recordings(whispers, beams, seconds):
    ours, theirs = whispers
    options = {"num_beams": beams, "return_timestamps": True, "repetition_penalty": 1.5}
    expected = theirs.generate(features_of(sound(seconds)), return_segments=True, **options)
    result = ours.generate(sound(seconds), **options)
    assert result.tokens == expected["sequences"][0].tolist()
    times = [(float(segment["start"]), float(segment["end"])) for segment in expected["segments"][0]]
    np.testing.assert_allclose([segment[:2] for segment in result.segments], times, atol=1e-6)
    assert len(times) > seconds


@pytest.mark.thorough
def test_an_unknown_language_and_no_audio(whispers):
    with pytest.raises(ArgumentError, match="one of de en fr|one of en de fr"):  # noqa: RUF043
        whispers[0].generate(sound(1), language="Klingon")
    assert whispers[0].generate(sound(0)).tokens == []
