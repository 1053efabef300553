"""Print the public half of the signing key, which clients take as public_key. A missing key file is made."""

from argparse import ArgumentParser, Namespace

from kernelgen_client import Client

from ..settings import read_settings
from ..signing import Signer
from .inputs import UsageError


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--key-file", metavar="FILE", help="default: the key that `kernelgen serve` uses")


def signer_of(options: Namespace) -> Signer:
    named = {"key_file": options.key_file, "signing_key": None} if options.key_file else {}
    try:
        return Signer.load(read_settings(named, variables=("key_file", "signing_key")))
    except ValueError as error:
        raise UsageError(error) from None


def signer_unless_served(client: Client, options: Namespace) -> Signer | None:
    if client.url and options.key_file:
        raise UsageError(f"the service at {client.url} signs the code, so --key-file does not apply")
    return None if client.url else signer_of(options)


def main(options: Namespace) -> None:
    print(signer_of(options).public_key)
