"""Write a model as one signed file, with its code and its packed weights for each target. The thin client runs it with
no service. A service named by --url signs it; otherwise the local signing key does, if there is one."""

import os
import re
import sys
import warnings
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from kernelgen_client import Client
from kernelgen_client.fetching.trust import Trust
from kernelgen_client.host import cpu_model
from kernelgen_client.hub import read_pretrained
from kernelgen_client.kgm.compiling import Compilation, check_path, shipping_targets
from kernelgen_client.kgm.opening import CompiledFile
from kernelgen_client.onnx.sources import BuildOptions

from .inputs import (
    UsageError,
    add_service_options,
    add_settings_options,
    client_of,
    is_model,
    pair,
    read_source,
    settings_of,
)
from .key import signer_unless_served
from .model import GivenModel, report_choice
from .text import printable
from .verify import summary

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".onnx", ".json", ".kgm", ".ort")


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model",
        help="an ONNX file; a Transformers model's folder, or OWNER/NAME on the Hugging Face hub; "
        "or a graph config with its weights in --input",
    )
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: the model's name, with .kgm")
    parser.add_argument(
        "--target",
        action="append",
        metavar="NAME",
        help="repeatable, or separated by commas; default: this host's best, and enough more for any CPU of its kind",
    )
    parser.add_argument(
        "--cpu",
        action="append",
        default=[],
        metavar="[TARGET=]MODEL",
        help="repeatable: take what was tuned for this CPU model, as `kernelgen targets` names it; default: host",
    )
    add_settings_options(parser, "--size")
    parser.add_argument(
        "--input",
        type=pair,
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="repeatable: a sample, where the code depends on an input. Naming one again begins another sample",
    )
    parser.add_argument("--key-file", metavar="FILE", help="without --url; default: the key of `kernelgen serve`")
    add_service_options(parser)


def main(options: Namespace) -> None:
    targets = shipping_targets(options.target)
    settings = settings_of(options)
    client = client_of(options)
    signer = signer_unless_served(client, options.key_file, may_make=False)
    compilation = Compilation(client, _cpus(options.cpu, targets), signer.sign if signer else None)
    compile_given = _compile_pretrained if _is_pretrained(options.model) else _compile_graph
    path = compile_given(options, settings, client, compilation, targets)
    print(summary(CompiledFile(path, Trust(None))))
    if signer or client.url:
        print(f"public key: {signer.public_key if signer else client.service.public_key()}")
    else:
        print(
            f"{path} is NOT SIGNED, since there is no signing key, so a client that has a public key will refuse it. "
            "Make a key once with `kernelgen key`, keep it, and give it to each build as --key-file or "
            "KERNELGEN_SIGNING_KEY.",
            file=sys.stderr,
        )


def _is_pretrained(model: str) -> bool:
    """True for a folder, and for a name on the hub that cannot be a mistyped path."""
    if os.path.exists(model):
        return os.path.isdir(model)
    is_path = model.lower().endswith(_FILE_SUFFIXES) or os.path.isdir(os.path.dirname(model))
    return bool(_HUB_NAME.fullmatch(model)) and not is_path


def _compile_pretrained(
    options: Namespace, settings: BuildOptions, client: Client, compilation: Compilation, targets: list[str]
) -> Path:
    if options.input:
        raise UsageError("--input is for an ONNX model or a graph config; a Transformers model needs no samples")
    path: Path = options.output or Path(f"{os.path.basename(os.path.abspath(options.model))}.kgm")
    check_path(path)
    print(f"kernelgen: loading and tracing {printable(options.model)}", file=sys.stderr)
    warnings.filterwarnings("ignore", category=FutureWarning, module="copyreg")  # PyTorch warns of its own code
    source = settings.applied_to(read_pretrained(options.model), client, targets)
    report_choice(source.choice)
    compilation.write(path, source, targets, [])
    return path


def _compile_graph(
    options: Namespace, settings: BuildOptions, client: Client, compilation: Compilation, targets: list[str]
) -> Path:
    given = read_source(options.model)
    if not is_model(given):
        raise UsageError("only an ONNX model or a graph config compiles to a file; `kernelgen bundle` takes kernels")
    if not options.output and not isinstance(given, Path):
        raise UsageError("name the file with -o")
    path: Path = options.output or Path(given.name).with_suffix(".kgm")
    check_path(path)
    model, *others = (GivenModel(given, sample) for sample in _samples(options.input))
    model.require_weights()
    source = model.prepared(partial(compilation.ask, target=targets[0]), settings, client, targets)
    with model.explained():
        compilation.write(path, source, targets, [each.feeds for each in (model, *others) if each.feeds])
    return path


def _cpus(given: list[str], targets: list[str]) -> dict[str, str]:
    """Return each target's CPU model. One that names no target serves the targets that have none of their own."""
    named = {target.lower(): cpu for target, _, cpu in (text.rpartition("=") for text in given)}
    cpus = dict.fromkeys(targets, named.pop("", "host")) | named
    return {target: cpu_model() if cpu == "host" else cpu for target, cpu in cpus.items()}


def _samples(inputs: list[tuple[str, str]]) -> list[list[tuple[str, str]]]:
    samples: list[dict[str, str]] = [{}]
    for name, text in inputs:
        if name in samples[-1]:
            samples.append({})
        samples[-1][name] = text
    return [list(sample.items()) for sample in samples]
