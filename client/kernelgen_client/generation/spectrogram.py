"""Whisper's log-mel spectrogram."""

import io
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kernelgen_client.calling.arguments import Array
from kernelgen_client.errors import ArgumentError, ConfigError
from kernelgen_client.generation.assets import ModelAssets

_FRAMES_AT_ONCE = 1000  # this bounds the memory that the spectra take
_LEAST_POWER = 1e-10
_RANGE = 8.0  # in powers of ten, below the loudest value


class Spectrogram:
    def __init__(self, assets: ModelAssets) -> None:
        settings = assets.json("preprocessor_config.json")
        kind = settings.get("feature_extractor_type")
        if kind != "WhisperFeatureExtractor" or "mel_filters.npy" not in assets.files:
            raise ConfigError(
                f"only Whisper's audio features are implemented, and the model has {kind or 'none'}; "
                "compile it from a folder with Whisper's preprocessor_config.json"
            )
        if settings.get("dither") or settings.get("padding_value"):
            raise ConfigError("preprocessor_config.json: `dither` and `padding_value` are only implemented for 0")
        self.sampling_rate: int = settings["sampling_rate"]
        self._hop: int = settings["hop_length"]
        self._window_samples: int = settings.get("n_samples") or settings["chunk_length"] * self.sampling_rate
        self.window_frames = self._window_samples // self._hop
        self.frame_seconds = self._hop / self.sampling_rate
        self._taper = np.hanning(settings["n_fft"] + 1)[:-1].astype(np.float32)
        self._bands = []  # each filter's frequencies, and their weights
        for weights in np.load(io.BytesIO(assets.files["mel_filters.npy"])).T:
            used = np.flatnonzero(weights)
            band = slice(used[0], used[-1] + 1) if len(used) else slice(0)
            self._bands.append((band, weights[band].copy()))

    def samples_of(self, audio: Any) -> Array:
        """Checks the caller's audio, and returns a copy in f32."""
        wanted = f"prompt: expected one channel of audio at {self.sampling_rate} Hz, as floats from -1 to 1"
        try:
            samples = np.asarray(audio)
        except ValueError:
            raise ArgumentError(f"{wanted}, got rows of different lengths") from None
        if samples.dtype.kind != "f" or samples.ndim != 1:
            got = (
                f"a {type(audio).__name__}" if samples.dtype.kind in "OSU" else f"{samples.dtype}{list(samples.shape)}"
            )
            raise ArgumentError(f"{wanted}, got {got}")
        if not np.isfinite(samples).all():
            raise ArgumentError(f"{wanted}, got a NaN or an infinity")
        return samples.astype(np.float32)

    def of(self, samples: Array) -> Array:
        """Returns [mels, frames]. Audio that is shorter than a window is first padded with silence."""
        size = len(self._taper)
        padded = np.pad(samples, (0, max(0, self._window_samples - len(samples))))
        frames = sliding_window_view(np.pad(padded, size // 2, mode="reflect"), size)[:: self._hop][:-1]
        mels = np.zeros((len(self._bands), len(frames)), np.float32)
        audible = min(len(frames), (len(samples) + size) // self._hop + 1)
        for start in range(0, audible, _FRAMES_AT_ONCE):
            block = slice(start, min(start + _FRAMES_AT_ONCE, audible))
            spectra = np.fft.rfft(frames[block] * self._taper)
            power = np.ascontiguousarray((spectra.real**2 + spectra.imag**2).T, np.float32)
            # The filters are narrow. A matrix product would also wake BLAS's threads, which then spin beside ours.
            for row, (band, weights) in zip(mels, self._bands, strict=True):
                row[block] = np.einsum("f,ft->t", weights, power[band])
        np.log10(np.maximum(mels, _LEAST_POWER, out=mels), out=mels)
        np.maximum(mels, mels.max() - _RANGE, out=mels)
        mels += 4
        mels /= 4
        return mels
