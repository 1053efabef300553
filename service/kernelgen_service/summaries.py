"""What the list of kernels says about each. A model's config can be megabytes, so it is abridged."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kernelgen.config import OPS
from kernelgen_client.fetching.protocol import serialise, sha256

from .models import Summary

_MOST_NAMES = 4
_LONGEST_NAME = 40
_LONGEST_FIELD = 100
_LONGEST_OPTION = 300
_LOOPS = {"Reduction": "reduce", "Cumulative": "scan"}
_STRUCTURE = ("op", "opset", "inputs", "weights", "constants", "nodes", "outputs")  # a graph's other fields are options


class Summarised(NamedTuple):
    summary: Summary
    kernels: Sequence[str] = ()  # the keys of those in a model or a loader
    program: str = ""  # a digest that a model shares with its loaders


def summarise(manifest: Mapping[str, Any], names: Sequence[str] = ()) -> Summarised:
    """`names` are those that requests have given a graph."""
    config = manifest["config"]
    if config["op"] == "graph":
        return _of_graph(manifest, names)
    if config["op"] not in OPS or "formula" in config:
        return Summarised(Summary.model_validate({**manifest, "kind": "part", "config": _of_part(config)}))
    return Summarised(Summary.model_validate({**manifest, "kind": "kernel"}))


def _of_graph(manifest: Mapping[str, Any], names: Sequence[str]) -> Summarised:
    config = manifest["config"]
    target, _, packs_on = manifest["target"].partition("@")
    brief: dict[str, Any] = {"op": "graph", "nodes": _count_nodes(config)}
    if "needs" in manifest:
        kind = "incomplete"
        brief["needs"] = _few(manifest["needs"])
    elif packs_on:
        kind = "loader"
    else:
        kind = "probe" if "probe" in config else "model"
        brief["steps"] = len(manifest["model"]["steps"])
    brief["inputs"] = _few([x["name"] for x in config.get("inputs", ())])
    brief["outputs"] = _few(config["outputs"])
    fields = {"kind": kind, "config": brief, "names": names, "options": _options(manifest)}
    kernels = [kernel["key"] for kernel in manifest.get("model", {}).get("kernels", ()) if kernel]
    program = sha256(serialise([config, manifest["schedule"], target]))
    return Summarised(Summary.model_validate({**manifest, **fields}), kernels, program)


def _count_nodes(graph: Mapping[str, Any]) -> int:
    """Those inside bodies count too."""
    values = (value for node in graph["nodes"] for value in node.get("attributes", {}).values())
    return len(graph["nodes"]) + sum(_count_nodes(x) for x in values if isinstance(x, dict) and "nodes" in x)


def _options(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are not at their defaults, named as a session's arguments are. A mix is only counted."""
    options = {field: value for field, value in manifest["config"].items() if field not in _STRUCTURE}
    if compress := options.pop("compress", None):
        options["weights"] = compress["dtype"] if list(compress) == ["dtype"] else compress
    if "mix" in options:
        options["mix"] = {level: len(nodes) for level, nodes in options["mix"].items()}
    if manifest["schedule"].get("kernels"):
        options["tuned"] = True
    return {name: _abridged(value) for name, value in options.items()}


def _abridged(value: Any) -> Any:
    text = json.dumps(value, separators=(",", ":"))
    return value if len(text) <= _LONGEST_OPTION else f"{text[:_LONGEST_OPTION]}…"


def _of_part(config: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the short fields, and list the functions in the formula."""
    terms = [term for term in config.get("formula", ()) if "function" in term]
    left_out = "formula", "arrays", "runtime_sizes"
    fields = {name: x for name, x in config.items() if name not in left_out and len(json.dumps(x)) <= _LONGEST_FIELD}
    if terms:
        fields["functions"] = list(dict.fromkeys(_LOOPS.get(term["op"], term["function"]) for term in terms))
    return fields


def _few(names: Sequence[str]) -> list[str]:
    shown = [name[:_LONGEST_NAME] for name in names[:_MOST_NAMES]]
    if len(names) > _MOST_NAMES:
        shown.append("…")
    return shown
