"""Print the public half of the signing key, which clients take as public_key. A missing key file is made."""

from argparse import ArgumentParser, Namespace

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


def main(options: Namespace) -> None:
    print(signer_of(options).public_key)
