"""The service's Ed25519 key."""

import base64
import contextlib
import hmac
import os
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from kernelgen_client.fetching.files import write_whole
from kernelgen_client.fetching.protocol import statement

from .settings import Settings


class Signer:
    def __init__(self, key: Ed25519PrivateKey) -> None:
        self._key = key
        self.public_key = base64.b64encode(key.public_key().public_bytes_raw()).decode()
        # Stored entries are sealed with this, so the service never signs what somebody else put in its store.
        self.seal_secret = hmac.digest(key.private_bytes_raw(), b"kernelgen-store-1", "sha256")

    def sign(self, request_digest: str, artifact_digest: str) -> str:
        return base64.b64encode(self._key.sign(statement(request_digest, artifact_digest))).decode()

    @classmethod
    def parse(cls, text: bytes, origin: str) -> "Signer":
        """A key in PEM, as `openssl genpkey -algorithm ed25519` writes it, or its 32 bytes in base64."""
        with contextlib.suppress(ValueError, TypeError, UnsupportedAlgorithm):
            if b"-----BEGIN" not in text:
                return cls(Ed25519PrivateKey.from_private_bytes(base64.b64decode(text.strip(), validate=True)))
            key = serialization.load_pem_private_key(text, password=None)
            if isinstance(key, Ed25519PrivateKey):
                return cls(key)
        raise ValueError(f"{origin} is not an Ed25519 private key, in unencrypted PEM or as 32 bytes in base64")

    @classmethod
    def load(cls, settings: Settings) -> "Signer":
        if settings.signing_key:
            return cls.parse(settings.signing_key.get_secret_value().encode(), "KERNELGEN_SIGNING_KEY")
        path = settings.key_file
        if not path.exists():
            _create(path)
        if path.stat().st_mode & 0o026:  # a group may read it: that is how Kubernetes hands a secret to a user
            raise ValueError(f"other users can read or change the signing key {path}; run chmod 600 on it")
        return cls.parse(path.read_bytes(), str(path))


def _create(path: Path) -> None:
    pem = Ed25519PrivateKey.generate().private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{os.urandom(6).hex()}")
    write_whole(draft, pem)
    try:
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        with contextlib.suppress(FileExistsError):  # of services that start together, all use the first one's key
            os.link(draft, path)
    finally:
        draft.unlink()
