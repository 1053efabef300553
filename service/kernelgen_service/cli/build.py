"""Compile a kernel for any target, here and with no service, or a model for a C program. With no -o, MODEL.onnx gives
MODEL.o, MODEL.h and the weights MODEL.kgm, and a compiled MODEL.kgm gives the first two."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, cast

from kernelgen.config.errors import Unsupported
from kernelgen_client import ConfigError, host, host_targets
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.kgm.layout import is_compiled

from .inputs import (
    MODEL_HELP,
    UsageError,
    add_service_options,
    add_session_options,
    client_of,
    is_model,
    model_flags,
    parse_config,
    read_json,
    read_source,
    refuse_model_flags,
    settings_of,
)
from .model import GivenModel
from .outputs import check_default_output, check_output

_WHOLE = ("artifact", "manifest")
_LINKED = ("object", "header")
_STANDARD_OUTPUT = Path("-")
_BY_SUFFIX = {
    ".o": "object",
    ".h": "header",
    ".s": "asm",
    ".ptx": "asm",
    ".ll": "ir",
    ".kgen": "artifact",
    ".json": "manifest",
    ".kgm": "weights",
}


def configure(parser: ArgumentParser) -> None:
    suffixes = ", ".join(f"{suffix} {form}" for suffix, form in _BY_SUFFIX.items())
    parser.add_argument("config", help=MODEL_HELP)
    parser.add_argument(
        "--target", help="default: the best that this host runs. An object picks among several, as in avx2,avx512"
    )
    parser.add_argument(
        "-o", "--output", type=Path, action="append", default=[], metavar="FILE", help=f"repeatable: {suffixes}"
    )
    parser.add_argument("--form", choices=[*_LINKED, "asm", "ir", *_WHOLE], help="default: by suffix; asm with no -o")
    parser.add_argument("--prefix", default="kernel", help="of every C name (default: kernel)")
    parser.add_argument("--schedule", metavar="JSON", help="one of the candidates, such as `kernelgen tune` prints")
    add_session_options(parser)
    add_service_options(parser)


def main(options: Namespace) -> None:
    from kernelgen.building import compiler

    from . import build_model

    compiler.check_prefix(options.prefix)
    from_file = is_compiled(options.config)
    source = Path(options.config) if from_file else read_source(options.config)
    if not is_model(source):
        refuse_model_flags(options)
    forms = _outputs(source, options, [".o", ".h"] if from_file else [".o", ".h", ".kgm"])
    wanted = set(forms.values())
    if from_file:
        if not wanted <= set(_LINKED) or model_flags(options) or options.schedule:
            raise UsageError("a compiled model gives only an object and a header, for the code that it holds")
        contents = build_model.from_compiled(source, forms, options)
    elif is_model(source) and not wanted <= set(_WHOLE):
        if not wanted <= {*_LINKED, "weights"}:
            raise UsageError("a model gives an object, a header and weights (.o, .h, .kgm), or else .kgen and .json")
        if options.schedule:
            raise UsageError("--schedule: a model's object gets what `kernelgen tune` has reported")
        contents = build_model.from_source(source, forms, options)
    else:
        contents = _built_here(source, forms, options)
    for path, content in contents.items():
        if path is _STANDARD_OUTPUT:
            sys.stdout.buffer.write(content)
        else:
            path.write_bytes(content)


def _outputs(source: Any, options: Namespace, default_suffixes: list[str]) -> dict[Path, str]:
    """Return the files to write, each with its form. The default suffixes are for a model's file with no -o."""
    forms = {path: options.form or _form_of(path) for path in options.output}
    if isinstance(source, Path) and not (forms or options.form):
        forms = {Path(source.name).with_suffix(suffix): _BY_SUFFIX[suffix] for suffix in default_suffixes}
        for path, form in forms.items():
            check_default_output(path, form)
    for path in forms:
        check_output(path, [options.config])
    if not forms and options.form in ("object", "artifact") and sys.stdout.isatty():
        raise UsageError(f"an {options.form} is binary: name a file with -o")
    return forms or {_STANDARD_OUTPUT: options.form or "asm"}


def _built_here(source: Any, forms: Mapping[Path, str], options: Namespace) -> dict[Path, bytes]:
    from kernelgen.building import compiler
    from kernelgen.building.recipe import Recipe, find_target
    from kernelgen.standalone.targets import best_first

    schedule = read_json(options.schedule) if options.schedule else None
    names = (options.target or "").replace(",", " ").split() or host_targets()[:1] or [host.base_target()]
    target, *others = dict.fromkeys(map(find_target, names))
    if "weights" in forms.values():
        raise UsageError("only a model has a file of weights; a kernel packs its own")
    if others:
        if not set(forms.values()) <= set(_LINKED):
            raise UsageError("several targets give only an object and a header")
        recipes = [Recipe.of(parse_config(source), each, schedule) for each in best_first([target, *others])]
        return {path: compiler.render_several(recipes, form, options.prefix) for path, form in forms.items()}

    def build(config: Any) -> Artifact:
        try:
            return Artifact(*compiler.build(Recipe.of(parse_config(config), target, schedule)))
        except Unsupported as error:
            raise ConfigError(str(error)) from None

    @cache
    def artifact() -> Artifact:
        if is_model(source):
            model = GivenModel(source, options.input)
            prepared = model.prepared(build, settings_of(options), client_of(options), [target.name])
            return model.artifact(prepared, build)
        return build(source)

    def content_of(form: str) -> bytes:
        if form not in _WHOLE:
            recipe = Recipe.of(parse_config(source), target, schedule)
            return compiler.render(recipe, cast(compiler.Form, form), options.prefix)
        return artifact().encode() if form == "artifact" else json.dumps(artifact().manifest, indent=2).encode() + b"\n"

    return {path: content_of(form) for path, form in forms.items()}


def _form_of(path: Path) -> str:
    if path.suffix.lower() not in _BY_SUFFIX:
        raise UsageError(f"{path}: end the name with one of {', '.join(_BY_SUFFIX)}, or pass --form")
    return _BY_SUFFIX[path.suffix.lower()]
