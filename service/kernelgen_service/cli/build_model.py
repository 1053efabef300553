"""A model for a C program. Its weights are a compiled file, and its object holds that file's code."""

from argparse import Namespace
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from kernelgen.building import compiler
from kernelgen.building.recipe import Recipe
from kernelgen.config import parse
from kernelgen.hardware.targets import TARGETS
from kernelgen.standalone.records import Packed, TargetCode, WeightsFile
from kernelgen.standalone.targets import best_first
from kernelgen_client import host
from kernelgen_client.kgm.compiling import Compilation, check_path, cpu_targets
from kernelgen_client.kgm.index import StoredProgram
from kernelgen_client.kgm.layout import Reader
from kernelgen_client.kgm.opening import CompiledFile
from kernelgen_client.loading import runtime
from kernelgen_client.old_formats.seeds import needs_random_calls
from kernelgen_client.onnx.compiled import trust_for_compiled

from .inputs import UsageError, client_of, settings_of
from .key import signer_unless_served
from .model import GivenModel
from .outputs import BUILT
from .text import printable


def from_source(source: Any, forms: Mapping[Path, str], options: Namespace) -> dict[Path, bytes]:
    """Writes the weights, and gives the other files' contents."""
    targets = [target.name for target in best_first(TARGETS[name] for name in cpu_targets(options.target))]
    weights = [path for path, form in forms.items() if form == "weights"]
    if len(weights) != 1:
        raise UsageError("a model's object and header go with one file of weights: name it with -o FILE.kgm")
    check_path(weights[0])
    model = GivenModel(source, options.input)
    model.require_weights()
    client = client_of(options)
    signer = signer_unless_served(client, None, may_make=False) if trust_for_compiled(client, None).keys else None
    compilation = Compilation(client, None, signer.sign if signer else None)
    prepared = model.prepared(partial(compilation.ask, target=targets[0]), settings_of(options), client, targets)
    with model.explained():
        compilation.write(weights[0], prepared, targets, [model.feeds] if model.feeds else [], BUILT)
    return from_compiled(weights[0], {path: form for path, form in forms.items() if form != "weights"}, options)


def from_compiled(path: Path, forms: Mapping[Path, str], options: Namespace) -> dict[Path, bytes]:
    compiled = CompiledFile(path, trust_for_compiled(client_of(options), None))
    entries = [
        _entry(compiled, target.name) for target in best_first(map(TARGETS.__getitem__, _targets(compiled, options)))
    ]
    compiled.check_weights(entries)
    packed = _packed(compiled.reader, {number for entry in entries for number in entry.buffers})
    codes = []
    for entry in entries:
        manifest, image = compiled.graph(entry)
        buffers = [packed[number] for number in entry.buffers]
        codes.append(TargetCode(TARGETS[entry.target], manifest, image, buffers, needs_random_calls(manifest)))
    data, fixed = compiled.reader.data, [name for name, _, _ in entries[0].variant.values]
    file = WeightsFile(data[: compiled.reader.blobs[0].offset].tobytes(), data.size)
    labels = compiled.index.labels.by_output()
    return {
        path: compiler.render_model(codes, file, fixed, labels, form, options.prefix) for path, form in forms.items()
    }


def _packed(reader: Reader, numbers: Iterable[int]) -> dict[int, Packed]:
    """Those blobs, with the checksums that the object will compute: this compiler's, whichever wrote the file."""
    own = runtime.load(*compiler.build(Recipe.of(parse(runtime.CONFIG), host.base_target())))
    return {
        number: Packed(*reader.blobs[number][:2], int(own.checksum(reader.view(number)) or "", 16))
        for number in numbers
    }


def _targets(compiled: CompiledFile, options: Namespace) -> list[str]:
    """By default all that the file has or, if it has both architectures, this host's."""
    stored = [name for name in compiled.index.targets if name in host.BASES]
    here = [name for name in stored if host.BASES[name] == host.base_target()]
    wanted = cpu_targets(options.target) if options.target else here or stored
    if not wanted or not set(wanted) <= set(stored):
        raise UsageError(f"{compiled.name} was compiled only for {printable(', '.join(compiled.index.targets))}")
    return wanted


def _entry(compiled: CompiledFile, target: str) -> StoredProgram:
    """A later program takes calls that the first does not."""
    entries = [entry for entry in compiled.index.programs if entry.target == target]
    if len({(entry.variant.ranks, entry.variant.values) for entry in entries}) > 1:
        raise UsageError(f"{compiled.name} has code for several ranks or values of an input, and an object takes one")
    return entries[-1]
