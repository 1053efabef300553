"""A request for a kernel and the service's answer to it, as they are hashed, signed and kept."""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from kernelgen_client.errors import ConfigError

SIGNATURE_HEADER = "Kernelgen-Signature"
DIGEST_HEADER = "Kernelgen-Digest"
MODEL_HEADER = "Kernelgen-Model"  # a model's name, percent-encoded. It is neither hashed nor signed
_LONGEST_MODEL_NAME = 100
_CHECKSUM_BYTES = 32


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def serialise(value: Any) -> bytes:
    """The one spelling of a JSON value that client and service both hash: keys sorted, no spaces, ASCII."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), default=_plain).encode()


def parse_json(text: str | bytes) -> Any:
    """Parse JSON in any of its encodings. Raises ValueError, also for a repeated key, which would lose a value."""
    try:
        return json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text, object_pairs_hook=_unique)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = {}
    for name, item in pairs:
        if name in value:
            raise ValueError(f"the key {name[:40]!r} is repeated")
        value[name] = item
    return value


def _plain(value: Any) -> Any:
    """Convert the mappings, and NumPy's numbers, arrays and types, that a config written in Python may hold."""
    if isinstance(value, Mapping):
        return dict(value)
    if type(value).__module__.startswith("numpy") or (isinstance(value, type) and hasattr(value, "dtype")):
        import numpy as np

        return np.dtype(value).name if isinstance(value, np.dtype | type) else value.tolist()
    raise TypeError(f"a {type(value).__name__} has no JSON form")


def statement(request_digest: str, artifact_digest: str) -> bytes:
    """What the service signs: that this artifact answers this request."""
    return f"kernelgen-answer-1\n{request_digest}\n{artifact_digest}".encode()


class NamedConfig(dict[str, Any]):
    """A graph config that knows the name of its model's file. Its JSON is the same as without."""

    def __init__(self, config: Mapping[str, Any], name: str) -> None:
        super().__init__(config)
        self.name = name


def name_of(config: Any) -> str:
    return config.name if isinstance(config, NamedConfig) else ""


def model_header(config: Any) -> dict[str, str]:
    """The header with which the service can list a model by name."""
    from urllib.parse import quote

    name = os.environ.get("KERNELGEN_MODEL_NAME", name_of(config))  # an empty one sends none
    return {MODEL_HEADER: quote(name[:_LONGEST_MODEL_NAME], errors="replace")} if name else {}


def model_name(header: str) -> str:
    """Read that header, whose bytes come as Latin-1. The name is one short line of visible text, or empty."""
    from urllib.parse import unquote_to_bytes

    text = " ".join(unquote_to_bytes(header.encode("latin-1")).decode(errors="replace").split())
    return "".join(x if x.isprintable() else "\N{REPLACEMENT CHARACTER}" for x in text[:_LONGEST_MODEL_NAME])


class Request(NamedTuple):
    config: Any
    target: str
    cpu: str | None = None
    schedule: Mapping[str, Any] | None = None

    def body(self, **more: Any) -> bytes:
        fields = {"config": self.config, "target": self.target}
        if self.cpu is not None:
            fields["cpu"] = self.cpu
        if self.schedule is not None:
            fields["schedule"] = self.schedule
        try:
            return serialise(fields | more)
        except (TypeError, ValueError, RecursionError) as error:
            raise ConfigError(f"config: {error}") from None

    def digest(self) -> str:
        return sha256(self.body())


class Answer(NamedTuple):
    """An artifact, with what ties it to a request."""

    artifact: bytes
    signature: str | None  # in base64
    cpu: str | None  # the CPU model that the request named
    expires: float = 0.0  # after this Unix time, ask the service again
    compiler: str | None = None  # for an embedded service's answer, which lasts as long as its compiler is installed

    def encode(self, name: str) -> bytes:
        """The entry of a cache or bundle. Its checksum covers its name, so it is valid under no other."""
        content = serialise([self.signature, self.cpu, self.expires, self.compiler]) + b"\n" + self.artifact
        return hashlib.sha256(name.encode() + content).digest() + content

    @classmethod
    def decode(cls, name: str, entry: bytes) -> "Answer":
        checksum, content = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if hashlib.sha256(name.encode() + content).digest() != checksum:
            raise ValueError("it is damaged, or answers another request")
        header, _, artifact = content.partition(b"\n")
        signature, cpu, expires, compiler = json.loads(header)
        return cls(artifact, signature, cpu, expires, compiler)
