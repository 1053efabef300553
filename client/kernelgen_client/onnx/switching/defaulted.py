"""A session with the defaults of `install`, less those that its model has no use for."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from kernelgen_client import host
from kernelgen_client.errors import ConfigError
from kernelgen_client.kgm.layout import is_compiled
from kernelgen_client.models.dialogue import fits
from kernelgen_client.models.source import Source
from kernelgen_client.onnx.reading import size_names
from kernelgen_client.onnx.session import InferenceSession, default_client
from kernelgen_client.onnx.sources import BuildOptions
from kernelgen_client.onnx.switching.defaults import LEVELS, NAMES, SEARCH, Defaults
from kernelgen_client.onnx.switching.refusals import remembering_refusals

_ARGUMENTS = {*NAMES, "read_config_from_model"} - {"compiled", "background"}  # ONNX Runtime ignores any others too
_ACCURACY = (*LEVELS, *SEARCH)  # a session that names one takes none from the defaults


def compiled_file_for(model: Any, defaults: Defaults) -> str | None:
    """The file that the option `compiled` puts in this model's place. A pattern matches the end of its path."""
    if not isinstance(model, str | os.PathLike):
        return None
    for pattern, file in defaults.get("compiled", {}).items():
        pattern = os.path.expanduser(pattern)
        for path in (os.path.abspath(model), os.path.realpath(model)):
            if path == os.path.abspath(pattern) or fnmatchcase(path, os.path.join("*", pattern)):
                return str(file)
    return None


class _LenientClient:
    """Asks again without an option that was only a default. Only the service can find a mask or a cache."""

    def __init__(self, client: Any, *, optional: Sequence[str], on_ask: Callable[[], None]) -> None:
        self._client = client
        self._optional = optional
        self._on_ask = on_ask

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def graph(self, config: Mapping[str, Any], *more: Any, **named: Any) -> Any:
        def ask(config: Mapping[str, Any]) -> Any:
            question = [config, repr(more)]  # with the target
            return remembering_refusals(self._client, question, lambda: self._client.graph(config, *more, **named))

        self._on_ask()
        while True:
            try:
                return ask(config)
            except ConfigError as error:
                given = [name for name in self._optional if name in config]
                if not given:
                    raise
                refused = next((name for name in given if f'{name}="' in str(error)), given[-1])
            plain: Any = copy.copy(config)  # which keeps the model's name
            del plain[refused]
            config = plain


class DefaultedSession(InferenceSession):
    def open(
        self,
        model: Any,
        sess_options: Any,
        arguments: Mapping[str, Any],
        defaults: Defaults,
        on_read: Callable[[], None] = lambda: None,
    ) -> None:
        """Takes the place of `__init__`. `on_read` is called once the model and its options have been read."""
        host.require(host.base_target())
        given = {name: value for name, value in arguments.items() if name in _ARGUMENTS}
        model = compiled_file_for(model, defaults) or model
        usable = {"client", "target", "compiled_key"}
        if is_compiled(model):  # its code is fixed
            usable.add("verify")
        elif isinstance(model, Mapping):
            usable.add("initializers")
        unused = {*given, *(_ACCURACY if given.keys() & _ACCURACY else ())}
        self._defaults = {
            name: x for name, x in defaults.items() if name in BuildOptions.names() and name not in unused
        }
        given = {name: defaults[name] for name in defaults.keys() & usable} | given
        if not is_compiled(model):
            client = given.get("client") or default_client()
            optional = [name for name in ("padding", "cache") if name in self._defaults]
            given["client"] = _LenientClient(client, optional=optional, on_ask=on_read)
        InferenceSession.__init__(self, model, sess_options, **given)

    def _options_for(self, source: Source, options: BuildOptions) -> BuildOptions:
        defaults = dict(self._defaults)
        nodes = source.config["nodes"]
        if "sizes" in defaults:
            defaults["sizes"] = {name: x for name, x in defaults["sizes"].items() if name in size_names(source)}
        if "outputs" in defaults:
            names = [defaults["outputs"]] if isinstance(defaults["outputs"], str) else defaults["outputs"]
            defaults["outputs"] = [name for name in names if any(name in node["outputs"] for node in nodes)]
        if "mix" in defaults:
            known = {*range(len(nodes)), *(node.get("name") for node in nodes)}
            mix = {level: [node for node in chosen if node in known] for level, chosen in defaults["mix"].items()}
            defaults["mix"] = {level: chosen for level, chosen in mix.items() if chosen}
        if fitting := _fitting_samples(defaults.pop("samples", None), source):
            defaults = {name: x for name, x in defaults.items() if name not in LEVELS} | {"samples": fitting}
        else:
            defaults.pop("tolerance", None)
        return replace(options, **defaults)


def _fitting_samples(samples: Any, source: Source) -> list[Mapping[str, Any]]:
    """Those that have the names of the model's inputs, and their shapes."""
    if samples is None:
        return []
    from kernelgen_client.tolerance.samples import read_samples  # zipfile is slow to import

    shapes = {x["name"]: x["shape"] for x in source.config["inputs"]}
    return [
        sample
        for sample in read_samples(samples)
        if shapes.keys() - source.weights.keys() <= sample.keys() <= shapes.keys()
        and all(fits(np.shape(value), shapes[name]) for name, value in sample.items())
    ]
