"""Which code may run: what is signed for this very request or, without a key, what came by a safe route."""

import binascii
import os
from collections.abc import Iterable
from typing import NamedTuple

from kernelgen_client.errors import TrustError
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.fetching.protocol import Answer, Request, sha256, statement


def is_loopback(host: str) -> bool:
    import ipaddress

    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Verified(NamedTuple):
    """An artifact that may run, and the answer that showed it, which a client with other keys can check for itself."""

    artifact: Artifact
    answer: Answer


class Trust:
    def __init__(self, public_keys: str | Iterable[str] | None) -> None:
        """Keys are in base64; one string may hold several, separated by commas or spaces."""
        if isinstance(public_keys, str):
            public_keys = public_keys.replace(",", " ").split()
        self.keys = [_decode_key(text) for text in public_keys or ()]
        if public_keys is not None and not self.keys:
            raise TrustError("public_key is empty; pass None to run unsigned code")

    @classmethod
    def of(cls, public_keys: str | Iterable[str] | None = None) -> "Trust":
        """Trust these keys, or by default those in KERNELGEN_PUBLIC_KEY."""
        if public_keys is None:
            public_keys = os.environ.get("KERNELGEN_PUBLIC_KEY") or None
        return cls(public_keys)

    def open(self, request: Request, answer: Answer, origin: str) -> Verified:
        """The answer's artifact, if it may run. `origin` says where the answer came from, for errors."""
        digest = request._replace(cpu=answer.cpu).digest() if self.keys else ""
        artifact = self.check(answer.artifact, digest, answer.signature, request.target, f"the kernel from {origin}")
        return Verified(artifact, answer)

    def check(self, content: bytes, request_digest: str, signature: str | None, target: str, what: str) -> Artifact:
        """Decode an artifact, if it may run as the answer to the request with this digest and target."""
        if self.keys:
            if not signature:
                raise TrustError(f"{what} is not signed, and this client has a public_key")
            if not any(_verifies(key, signature, request_digest, sha256(content)) for key in self.keys):
                raise TrustError(f"{what} is not signed for this request by a key in public_key")
        try:
            artifact = Artifact.decode(content)
        except ValueError as error:
            raise TrustError(f"{what} is unusable: {error}") from None
        found = artifact.manifest.get("target")
        if found != target:
            raise TrustError(f"{what} is for {found!r}, not {target!r}")
        return artifact


def _decode_key(text: str) -> bytes:
    try:
        key = binascii.a2b_base64(text.strip(), strict_mode=True)
    except (ValueError, AttributeError):
        key = b""
    if len(key) != 32:
        raise TrustError("public_key must be 32 bytes in base64, as GET /v1/public-key gives it")
    return key


def _verifies(key: bytes, signature: str, *digests: str) -> bool:
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    try:
        Ed25519PublicKey.from_public_bytes(key).verify(binascii.a2b_base64(signature), statement(*digests))
    except (InvalidSignature, ValueError):
        return False
    return True
