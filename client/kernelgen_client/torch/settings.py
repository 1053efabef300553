"""The options and the state that all graphs of one model share."""

import weakref
from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any

import torch

from kernelgen_client import Client
from kernelgen_client.errors import ConfigError
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.loading.runtime import Runtime
from kernelgen_client.onnx.sources import level_of, skips_padding
from kernelgen_client.torch.reports import Report
from kernelgen_client.torch.runner import Runner

Weights = str | Mapping[str, Any] | None
_NO_WORK = {"op": "graph", "opset": 21, "inputs": [{"name": "x", "shape": []}], "nodes": [], "outputs": ["x"]}


def compression(weights: Weights) -> Weights:
    """Spell `weights` as a config's `compress`. A session chooses the type of the scales itself."""
    if not isinstance(weights, Mapping):
        return weights
    return {"dtype": "u4"} | {name: x for name, x in weights.items() if name != "scale_dtype"}


def pytorch_precision() -> str:
    """The level that the program has set for PyTorch's own products."""
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # it was set for each backend, and they differ
        on_cpu = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
        return {"tf32": "high", "bf16": "medium"}.get(on_cpu, "highest")


class SharedSettings:
    def __init__(
        self,
        client: Client | None,
        weights: Weights,
        report: Report,
        padding: str | None = None,
        precision: str | None = None,
    ) -> None:
        self._given = client
        self._weights = weights
        self._padding = padding
        self.named_precision = level_of(precision)
        self.skips_padding = skips_padding(padding)
        self.has_mask = False  # whether some part has taken the option to skip padding
        self.report = report
        self.client = client or Client()
        self.fields = {} if weights is None else {"compress": compression(weights)}
        self.needs_service = False  # or else PyTorch runs what cannot be fetched
        self.runners: weakref.WeakValueDictionary[Hashable, Runner] = weakref.WeakValueDictionary()

    @property
    def precision(self) -> str:
        """The level for a call that is made now."""
        return self.named_precision or pytorch_precision()

    def check(self) -> None:
        """Refuse a bad option now, even if no layer uses it."""
        if not self.fields:
            return
        try:
            self.client.graph(_NO_WORK | self.fields)
        except ConfigError as error:
            raise ConfigError(f"weights={self._weights!r}: {error}") from None

    def graph(self, config: Mapping[str, Any], precision: str) -> tuple[Artifact, Runtime]:
        """Build one part of the model. The service refuses to skip padding in a part that has no mask."""
        config = {**config, **self.fields}
        if precision != "highest":
            config["precision"] = precision
        if self.skips_padding:
            with suppress(ConfigError):  # the plain config has any other fault too
                built = self.client.graph(config | {"padding": "skip"})
                self.has_mask = True
                return built
        return self.client.graph(config)

    def __deepcopy__(self, _: object) -> "SharedSettings":
        return SharedSettings(self._given, self._weights, Report(), self._padding, self.named_precision)

    def __reduce__(self) -> Any:
        if self._given:
            raise TypeError(
                "a model that was optimised with a client of its own cannot be pickled: keep the original or its "
                "state_dict and optimise again, or write a model file with kernelgen_client.torch.export"
            )
        return _restored, (self._weights, self._padding, self.named_precision)


def _restored(weights: Weights, padding: str | None = None, precision: str | None = None) -> SharedSettings:
    return SharedSettings(None, weights, Report(), padding, precision)
