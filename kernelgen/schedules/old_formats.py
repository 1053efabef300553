"""The spelling of a config by which a model's tuning record of format 1 names a nest or a fused product."""

from collections.abc import Mapping
from typing import Any

_OPS = {"SizeValue": "size", "Counter": "index", "Read": "load", "Reduction": "reduce", "Cumulative": "scan"}


def as_recorded(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """A canonical config in that spelling. Only its hash is used."""
    if "formula" not in config:
        return config
    fields = {name: value for name, value in config.items() if name != "formula"}
    terms = list(map(_term, config["formula"]))
    if "extents" in config:
        return fields | {"terms": terms}
    if _is_winograd_of_bytes(config):
        fields["algorithm"] = "direct"
    post_ops = [_post_op(term) for term in config["formula"] if term["op"] == "Read"]
    return fields | _without_empty({"formula": terms, "post_ops": post_ops})


def _is_winograd_of_bytes(config: Mapping[str, Any]) -> bool:
    """True for the convolutions of bytes that were then asked for as `direct`, and now are not."""
    is_plain = (
        config["op"] == "conv2d" and list(config["kernel"]) == [3, 3] and not config.keys() & {"stride", "groups"}
    )
    return is_plain and config.get("src", {}).get("dtype") in ("s8", "u8")


def _term(term: Mapping[str, Any]) -> dict[str, Any]:
    is_apply = term["op"] == "Apply"
    texts = [term[name] for name in ("value", "size", "array", "function") if name in term]
    fields = {
        "op": term["function"] if is_apply else _OPS.get(term["op"], term["op"].lower()),
        "dtype": term.get("dtype", "s64"),
        "operands": term.get("operands") or [term[name] for name in ("operand", "offset") if name in term],
        "text": "" if is_apply else "".join(texts),
        "axes": [term["axis"]] if "axis" in term else term.get("over") or term.get("along"),
        "strides": term.get("strides"),
        "alpha": float(term.get("alpha", 0)),
        "beta": float(term.get("beta", 0)),
    }
    return _without_empty(fields)


def _post_op(read: Mapping[str, Any]) -> dict[str, Any]:
    fields = {"op": "add", "arg": read["array"], "broadcast": read["broadcast"], "dtype": read["dtype"]}
    return {name: value for name, value in fields.items() if value not in ("full", "f32")}


def _without_empty(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}
