"""Compile a kernel for any target, here and with no service."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from kernelgen_client import host, host_targets
from kernelgen_client.fetching.artifact import Artifact

from .inputs import CONFIG_HELP, UsageError, parse_config, read_json

if TYPE_CHECKING:
    from kernelgen.recipe import Recipe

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
    parser.add_argument("config", help=CONFIG_HELP)
    parser.add_argument("--target", help="default: the best that this host runs")
    parser.add_argument(
        "-o", "--output", type=Path, action="append", default=[], metavar="FILE", help=f"repeatable: {suffixes}"
    )
    parser.add_argument(
        "--form", choices=list(dict.fromkeys(_BY_SUFFIX.values())), help="default: by suffix; asm with no -o"
    )
    parser.add_argument("--prefix", default="kernel", help="of every C name (default: kernel)")
    parser.add_argument("--schedule", metavar="JSON", help="one of the candidates, such as `kernelgen tune` prints")


def main(options: Namespace) -> None:
    from kernelgen.recipe import Recipe

    forms = {path: options.form or _form_of(path) for path in options.output}
    if os.path.exists(options.config) and any(path.exists() and path.samefile(options.config) for path in forms):
        raise UsageError(f"the output would overwrite the config {options.config}")
    schedule = read_json(options.schedule) if options.schedule else None
    target = options.target or next(iter(host_targets()), None) or host.base_target()
    recipe = Recipe.of(parse_config(read_json(options.config)), target, schedule)
    if not forms:
        if options.form in ("object", "artifact") and sys.stdout.isatty():
            raise UsageError(f"an {options.form} is binary: name a file with -o")
        sys.stdout.buffer.write(_content(recipe, options.form or "asm", options.prefix))
    contents = {path: _content(recipe, form, options.prefix) for path, form in forms.items()}
    for path, content in contents.items():
        path.write_bytes(content)


def _form_of(path: Path) -> str:
    if path.suffix.lower() not in _BY_SUFFIX:
        raise UsageError(f"{path}: end the name with one of {', '.join(_BY_SUFFIX)}, or pass --form")
    return _BY_SUFFIX[path.suffix.lower()]


def _content(recipe: "Recipe", form: str, prefix: str) -> bytes:
    from kernelgen import compiler

    if form not in ("artifact", "manifest"):
        return compiler.render(recipe, cast(compiler.Form, form), prefix)
    built = compiler.build(recipe)
    if form == "manifest":
        return json.dumps(built.manifest, indent=2).encode() + b"\n"
    return Artifact(built.manifest, built.image).encode()
