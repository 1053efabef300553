"""Compile a kernel or a model for any target, here and with no service."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from functools import cache
from pathlib import Path
from typing import Any, cast

from kernelgen.errors import Unsupported
from kernelgen_client import ConfigError, host, host_targets
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.onnx.sources import Settings

from .inputs import MODEL_HELP, UsageError, add_session_options, is_model, parse_config, read_json, read_source
from .model import Model

_WHOLE = ("artifact", "manifest")
_BY_SUFFIX = {
    ".o": "object",
    ".h": "header",
    ".s": "asm",
    ".ptx": "asm",
    ".ll": "ir",
    ".kgen": "artifact",
    ".json": "manifest",
}


def configure(parser: ArgumentParser) -> None:
    suffixes = ", ".join(f"{suffix} {form}" for suffix, form in _BY_SUFFIX.items())
    parser.add_argument("config", help=MODEL_HELP)
    parser.add_argument("--target", help="default: the best that this host runs")
    parser.add_argument(
        "-o", "--output", type=Path, action="append", default=[], metavar="FILE", help=f"repeatable: {suffixes}"
    )
    parser.add_argument(
        "--form", choices=list(dict.fromkeys(_BY_SUFFIX.values())), help="default: by suffix; asm with no -o"
    )
    parser.add_argument("--prefix", default="kernel", help="of every C name (default: kernel)")
    parser.add_argument("--schedule", metavar="JSON", help="one of the candidates, such as `kernelgen tune` prints")
    add_session_options(parser)


def main(options: Namespace) -> None:
    from kernelgen import compiler
    from kernelgen.recipe import Recipe, find_target

    forms = {path: options.form or _form_of(path) for path in options.output}
    if os.path.exists(options.config) and any(path.exists() and path.samefile(options.config) for path in forms):
        raise UsageError(f"the output would overwrite the config {options.config}")
    schedule = read_json(options.schedule) if options.schedule else None
    target = find_target(options.target or next(iter(host_targets()), None) or host.base_target())
    source, wanted = read_source(options.config), list(forms.values()) or [options.form or "asm"]
    if not forms and options.form in ("object", "artifact") and sys.stdout.isatty():
        raise UsageError(f"an {options.form} is binary: name a file with -o")
    if is_model(source) and (lacking := [form for form in wanted if form not in _WHOLE]):
        raise UsageError(f"a model has no {lacking[0]}: write its artifact (-o FILE.kgen) or manifest (-o FILE.json)")
    if not is_model(source) and (options.size or options.input):
        raise UsageError("--size and --input are for a model; a kernel's sizes are in its config")

    def build(config: Any) -> Artifact:
        try:
            return Artifact(*compiler.build(Recipe.of(parse_config(config), target, schedule)))
        except Unsupported as error:
            raise ConfigError(str(error)) from None

    @cache
    def artifact() -> Artifact:
        if is_model(source):
            model = Model(source, options.input)
            return model.artifact(model.prepared(build, Settings(dict(options.size))), build)
        return build(source)

    def content_of(form: str) -> bytes:
        if form not in _WHOLE:
            recipe = Recipe.of(parse_config(source), target, schedule)
            return compiler.render(recipe, cast(compiler.Form, form), options.prefix)
        return artifact().encode() if form == "artifact" else json.dumps(artifact().manifest, indent=2).encode() + b"\n"

    if not forms:
        sys.stdout.buffer.write(content_of(wanted[0]))
    contents = {path: content_of(form) for path, form in forms.items()}
    for path, content in contents.items():
        path.write_bytes(content)


def _form_of(path: Path) -> str:
    if path.suffix.lower() not in _BY_SUFFIX:
        raise UsageError(f"{path}: end the name with one of {', '.join(_BY_SUFFIX)}, or pass --form")
    return _BY_SUFFIX[path.suffix.lower()]
