"""Print the public half of the signing key, which clients take as public_key. A missing key file is made."""

import base64
from argparse import ArgumentParser, Namespace

from kernelgen_client import Client

from ..settings import read_settings
from ..signing import Signer
from .inputs import UsageError


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--key-file", metavar="FILE", help="default: the key that `kernelgen serve` uses")


def signer_of(key_file: str | None) -> Signer:
    named = {"key_file": key_file, "signing_key": None} if key_file else {}
    try:
        return Signer.load(read_settings(named, variables=("key_file", "signing_key")))
    except ValueError as error:
        raise UsageError(error) from None


def signer_unless_served(client: Client, key_file: str | None) -> Signer | None:
    if client.url and key_file:
        raise UsageError(f"the service at {client.url} signs the code, so --key-file does not apply")
    if client.url:
        return None
    signer = signer_of(key_file)
    if client.trust.keys and base64.b64decode(signer.public_key) not in client.trust.keys:
        raise UsageError(f"the local key {signer.public_key} is not in --public-key or KERNELGEN_PUBLIC_KEY")
    return signer


def main(options: Namespace) -> None:
    print(signer_of(options.key_file).public_key)
