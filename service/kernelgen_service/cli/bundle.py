"""Build configs and models for several targets into one signed file, from which a client runs with no service.
A service named by --url signs it; otherwise the local signing key does."""

from argparse import ArgumentParser, Namespace
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from kernelgen.building.recipe import find_target
from kernelgen_client import Client, ConfigError, host
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.fetching.bundle import write_bundle
from kernelgen_client.fetching.progress import fetch_with_progress
from kernelgen_client.fetching.protocol import Answer, Request, sha256
from kernelgen_client.loading import runtime

from .inputs import (
    MODEL_HELP,
    UsageError,
    add_service_options,
    add_session_options,
    client_of,
    describe,
    is_model,
    read_configs,
    refuse_model_flags,
    settings_of,
)
from .key import signer_unless_served
from .model import GivenModel
from .outputs import check_output

_BASE_TARGETS = {"x86_64": "sse41", "aarch64": "neon"}
_AT_ONCE = 4


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("configs", nargs="+", help=f"{MODEL_HELP}; JSON may hold a list of configs")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    parser.add_argument(
        "--target", action="append", required=True, help="repeatable, or separated by commas", metavar="NAME"
    )
    parser.add_argument(
        "--cpu",
        action="append",
        default=[],
        metavar="MODEL",
        help="repeatable: add the kernels tuned for this model, as `kernelgen targets` names it, or `host`",
    )
    parser.add_argument("--key-file", metavar="FILE", help="without --url; default: the key of `kernelgen serve`")
    add_session_options(parser)
    add_service_options(parser)


def main(options: Namespace) -> None:
    targets = [find_target(name) for names in options.target for name in names.replace(",", " ").split()]
    sources = read_configs(options.configs)
    configs = [x for x in sources if not is_model(x)]
    models = [x for x in sources if is_model(x)]
    if not models:
        refuse_model_flags(options)
    if not targets:
        raise UsageError("--target names no target")
    check_output(options.output, options.configs)
    if options.output.exists() and not options.output.is_file():  # the new file would take a device's name
        raise UsageError(f"{options.output} is not a regular file")
    cpus = [None, *(host.cpu_model() if cpu == "host" else cpu for cpu in options.cpu)]
    requests = [Request(config, target.name, cpu) for config in configs for target in targets for cpu in cpus]
    # A GPU's host may be of either architecture.
    bases = {_BASE_TARGETS.get(target.arch, base) for target in targets for base in _BASE_TARGETS.values()}
    requests += [Request(runtime.CONFIG, base) for base in sorted(bases)]

    client = client_of(options)
    signer = signer_unless_served(client, options.key_file)
    for source in models:
        requests += _requests_of(source, [target.name for target in targets], client, options)
    answers = _fetch_all(client, requests)
    if signer:
        answers = [
            answer._replace(signature=signer.sign(request.digest(), sha256(answer.artifact)))
            for request, answer in zip(requests, answers, strict=True)
        ]
    for request, answer in zip(requests, answers, strict=True):
        client.trust.open(request, answer, "the local key" if signer else client.service.origin)
    write_bundle(options.output, zip(requests, answers, strict=True))
    print(f"{options.output}: {len(requests)} kernels, {options.output.stat().st_size / 1e3:.0f} kB")
    print(f"public key: {signer.public_key if signer else client.service.public_key()}")


def _requests_of(source: Any, targets: list[str], client: Client, options: Namespace) -> list[Request]:
    """Return all the requests that a session of this model makes, on each target."""
    model = GivenModel(source, options.input)
    requests: list[Request] = []

    def answer(config: Any, target: str) -> Artifact:
        request = Request(config, target)
        if request not in requests:
            requests.append(request)
        return Artifact.decode(fetch_with_progress(client.service, request).artifact)

    settings = settings_of(options)
    for target in targets:
        ask = partial(answer, target=target)
        try:
            prepared = model.prepared(ask, settings, client, targets)
            model.artifact(prepared, ask)
        except ConfigError as error:
            raise ConfigError(f"{model.name} for {target}: {error}") from None
        if prepared.choice:
            settings = settings.with_choice(prepared.choice)
    return requests


def _fetch_all(client: Client, requests: list[Request]) -> list[Answer]:
    def fetch(request: Request) -> Answer:
        try:
            return client.service.fetch(request)
        except ConfigError as error:
            raise ConfigError(f"{describe(request.config)} for {request.target}: {error}") from None

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(tqdm(pool.map(fetch, requests), "building", len(requests), unit="kernel"))
