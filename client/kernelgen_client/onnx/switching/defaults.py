"""The defaults of `install`: one table that its arguments, the launcher's flags and the variables all follow."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from kernelgen_client import host
from kernelgen_client.errors import ArgumentError, ConfigError
from kernelgen_client.fetching.trust import Trust
from kernelgen_client.onnx.sources import BuildOptions

Defaults = Mapping[str, Any]
LEVELS, SEARCH = ("precision", "mix"), ("tolerance", "samples")  # the two ways to ask for an accuracy


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        if text.startswith(("{", "[")):
            raise
        return text


def _list(text: str) -> Any:
    return json.loads(text) if text.lstrip().startswith("[") else [part.strip() for part in text.split(",")]


def _pairs(text: str) -> Any:
    if text.lstrip().startswith("{"):
        return json.loads(text)
    pairs = [part.partition("=") for part in text.split(",")]
    if not all(name.strip() and value.strip() for name, _, value in pairs):
        raise ValueError("expected NAME=VALUE pairs with commas between them, or JSON")
    return {name.strip(): _json_or_text(value.strip()) for name, _, value in pairs}


def truth(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("expected 1 or 0")
    return text.lower() in ("1", "true", "yes", "on")


class TextOption(NamedTuple):
    """An option as a flag and a variable give it."""

    meaning: str = "as for InferenceSession"
    read: Callable[[str], Any] = _json_or_text


# Each of a session's build options is here, whether or not it has a line of its own.
TEXT_OPTIONS = dict.fromkeys(BuildOptions.names(), TextOption()) | {
    "precision": TextOption("highest, high, medium or low"),
    "tolerance": TextOption("the fastest mix of precisions whose error on the samples is within this", float),
    "samples": TextOption(".npz files of feeds, with commas between them; each model takes those that fit it", _list),
    "mix": TextOption("other precisions for some nodes, as JSON"),
    "padding": TextOption("with skip, positions that the attention mask hides are not computed, and are 0"),
    "cache": TextOption("the type of a decoder's KV cache: f32, f16 or s8"),
    "weights": TextOption("compress the linear layers: s8, u4 and so on, or JSON"),
    "sizes": TextOption("fix or bound named sizes: batch=1,length=64, or JSON", _pairs),
    "outputs": TextOption("intermediate tensors to add to the outputs, with commas between them", _list),
    "winograd": TextOption("whether convolutions may use Winograd's algorithm", truth),
    "target": TextOption("the instruction set; by default the best that this host runs", str),
    "verify": TextOption("whether a compiled file's weights are checked as it opens", truth),
    "compiled": TextOption("run compiled files in place of ONNX files: PATTERN=FILE.kgm,… or JSON", _pairs),
    "compiled_key": TextOption("the public key that must have signed compiled files; it binds no other model", str),
    "background": TextOption("let ONNX Runtime answer until a model is built", truth),
}
OF_FILES = ("compiled", "samples")  # children get them with whole paths, as the program may change its folder
NAMES = (*TEXT_OPTIONS, "client", "initializers")


def variable_of(name: str) -> str:
    return f"KERNELGEN_{name.upper()}"


def _from_variables() -> dict[str, Any]:
    found = {}
    for name, option in TEXT_OPTIONS.items():
        if text := os.environ.get(variable_of(name), "").strip():
            try:
                found[name] = option.read(text)
            except ValueError as error:
                raise ConfigError(f"{variable_of(name)}: cannot read {text!r:.80}: {error}") from None
    return found


def checked_defaults(arguments: Defaults, *, is_inherited: bool = False) -> dict[str, Any]:
    """Joins the arguments with the variables. A mistake raises now, and does not send every model to ONNX Runtime.

    A child process may have inherited a tolerance without its samples, which is no mistake.
    """
    if unknown := arguments.keys() - NAMES:
        raise TypeError(f"install has no argument {min(unknown)!r}; it takes {', '.join(NAMES)}")
    defaults = {name: value for name, value in (_from_variables() | dict(arguments)).items() if value is not None}
    for name in ("sizes", "compiled"):
        if not isinstance(defaults.get(name, {}), Mapping):
            raise ConfigError(f"{name}: expected a dict, got {defaults[name]!r:.80}")
    if "samples" in defaults:
        defaults["samples"] = _listed(defaults["samples"])
    elif "tolerance" in defaults and not is_inherited:
        raise ArgumentError("tolerance: it needs `samples`, a list of typical feeds on which to measure the error")
    building = {name: x for name, x in defaults.items() if name in BuildOptions.names()}
    for left_out in (LEVELS, SEARCH):  # both may be given: the levels then serve the models that no sample fits
        BuildOptions(**{name: x for name, x in building.items() if name not in left_out})
    if not isinstance(defaults.get("compiled_key", ""), str):
        defaults["compiled_key"] = list(defaults["compiled_key"])  # which each model and each child process can read
    Trust(defaults.get("compiled_key"))
    if "target" in defaults and str(defaults["target"]).strip().lower() not in host.BASES:
        raise ConfigError(f"target: expected one of {', '.join(host.BASES)}, got {defaults['target']!r:.80}")
    if "compiled" in defaults:
        defaults["compiled"] = {os.fspath(name): _existing(path) for name, path in defaults["compiled"].items()}
    return defaults


def _listed(samples: Any) -> Any:
    """Several models read them, and perhaps from another folder."""
    if isinstance(samples, Mapping | str | os.PathLike):
        samples = [samples]
    if not isinstance(samples, Iterable):
        return samples
    return [os.path.abspath(x) if isinstance(x, str | os.PathLike) else x for x in samples]


def _existing(path: Any) -> str:
    if not (isinstance(path, str | os.PathLike) and os.path.isfile(os.path.expanduser(path))):
        raise ConfigError(f"compiled: there is no file {path}")
    return os.path.abspath(os.path.expanduser(path))
