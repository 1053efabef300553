"""What the list of kernels says about each. A model's config can be megabytes, so it is abridged."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from kernelgen.config import OPS

from .models import Summary

_MOST_NAMES = 4
_LONGEST_NAME = 40
_LONGEST_FIELD = 100
_LOOPS = {"Reduction": "reduce", "Cumulative": "scan"}


def summarise(manifest: Mapping[str, Any]) -> Summary:
    config = manifest["config"]
    if config["op"] == "graph":
        return Summary.model_validate({**manifest, "kind": "model", "config": _of_model(manifest)})
    if config["op"] not in OPS or "formula" in config:
        return Summary.model_validate({**manifest, "kind": "part", "config": _of_part(config)})
    return Summary.model_validate({**manifest, "kind": "kernel"})


def _of_model(manifest: Mapping[str, Any]) -> dict[str, Any]:
    config = manifest["config"]
    code = {"steps": len(manifest["model"]["steps"])} if "model" in manifest else {"needs": _few(manifest["needs"])}
    names = {"inputs": _few([x["name"] for x in config.get("inputs", ())]), "outputs": _few(config["outputs"])}
    return {"op": "graph", "nodes": len(config["nodes"]), **code, **names}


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
