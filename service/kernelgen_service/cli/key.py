"""Print the public half of the signing key, which clients take as public_key. A missing key file is made."""

import base64
import os
import sys
from argparse import ArgumentParser, Namespace

from kernelgen_client import Client

from ..settings import Settings, read_settings
from ..signing import Signer
from .inputs import UsageError


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--key-file", metavar="FILE", help="default: the key that `kernelgen serve` uses")


def _settings(key_file: str | None) -> Settings:
    named = {"key_file": key_file, "signing_key": None} if key_file else {}
    try:
        return read_settings(named, variables=("key_file", "signing_key"))
    except ValueError as error:
        raise UsageError(error) from None


def _has_key(settings: Settings) -> bool:
    return bool(settings.signing_key) or settings.key_file.exists()


def _signer(settings: Settings) -> Signer:
    is_new = not _has_key(settings)
    try:
        signer = Signer.load(settings)
    except ValueError as error:
        raise UsageError(error) from None
    if is_new:
        advice = "Keep it: clients that are given its public key refuse what any other key signs."
        print(f"made a new signing key, {settings.key_file}. {advice}", file=sys.stderr)
    return signer


def signer_unless_served(client: Client, key_file: str | None, *, may_make: bool = True) -> Signer | None:
    """The local key. None if the service at the client's URL signs, or if there is no key and none may be made."""
    if client.url and key_file:
        raise UsageError(f"the service at {client.url} signs the code, so --key-file does not apply")
    if client.url:
        return None
    settings = _settings(key_file)
    if not _has_key(settings) and (client.trust.keys or not may_make):  # no client would trust a new key
        if client.trust.keys or key_file or os.environ.get("KERNELGEN_KEY_FILE"):
            raise UsageError(f"{settings.key_file}: there is no such key; `kernelgen key --key-file` makes one")
        return None
    signer = _signer(settings)
    if client.trust.keys and base64.b64decode(signer.public_key) not in client.trust.keys:
        raise UsageError(f"the local key {signer.public_key} is not in --public-key or KERNELGEN_PUBLIC_KEY")
    return signer


def main(options: Namespace) -> None:
    print(_signer(_settings(options.key_file)).public_key)
