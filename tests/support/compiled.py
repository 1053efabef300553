"""Compiled model files, built in this process and signed with a key that only the tests have."""

import functools
import hashlib
import json
import struct

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import ValidationError

from kernelgen.building import compiler
from kernelgen.building.recipe import Recipe
from kernelgen.config import parse
from kernelgen.config.errors import Unsupported
from kernelgen.planning import linking
from kernelgen_client import Client, ConfigError
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.fetching.protocol import Answer, sha256
from kernelgen_client.fetching.trust import Trust, Verified
from kernelgen_client.onnx import InferenceSession, compile_model
from kernelgen_service.signing import Signer
from support.graphs import build
from support.machines import BEST

SIGNER, STRANGER = (Signer(Ed25519PrivateKey.generate()) for _ in range(2))
HEADER = struct.Struct("<8sQQQ32s")  # as docs/kgm.md has it


def built(recipe):
    """Kernels are shared with the other tests."""
    if recipe.config.op != "graph":
        return Artifact(*build(recipe))
    planned = json.loads(json.dumps(compiler.plan(recipe)))
    return Artifact(*linking.link(recipe, planned, list(map(build, linking.recipes(recipe, planned)))))


def fetch(request):
    try:
        return built(Recipe.of(parse(json.loads(request.body())["config"]), request.target, request.schedule))
    except (Unsupported, ValidationError) as error:
        raise ConfigError(str(error)) from error


class Signing:
    """Stands in for the Client of `compile_model`."""

    trust = Trust(None)

    def answer(self, request):
        content = (artifact := fetch(request)).encode()
        return Verified(artifact, Answer(content, SIGNER.sign(request.digest(), sha256(content)), request.cpu))


def compiled(model, path, **options):
    compile_model(model, path, **{"client": Signing(), "targets": BEST, **options})
    return path


@functools.cache
def trusting(signer=SIGNER):
    return Client(public_key=signer.public_key, offline=True)


def opened(path, *arguments, **options):
    return InferenceSession(path, *arguments, **{"client": trusting(), **options})


def split(content):
    """A file's blobs, with their padding and room for the header, and its index."""
    offset = HEADER.unpack_from(content)[2]
    return bytearray(content[:offset]), json.loads(content[offset:])


def forged(body, index, *, resum=False):
    """A file whose index has the right checksum, as anyone can make one. With `resum`, so have its blobs."""
    for blob in index["blobs"] if resum else ():
        blob[2] = sha256(body[blob[0] : blob[0] + blob[1]])
    text, (magic, version, *_) = json.dumps(index).encode(), HEADER.unpack_from(body)
    return HEADER.pack(magic, version, len(body), len(text), hashlib.sha256(text).digest()) + body[HEADER.size :] + text
