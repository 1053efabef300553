"""What a file's index says of its model. None of it is signed: it only names things, and chooses among signed code."""

from dataclasses import asdict, fields
from typing import Any, NamedTuple

from kernelgen_client.kgm.layout import Reader
from kernelgen_client.kgm.shapes import OneOf, Whole, check_shape, optional
from kernelgen_client.models.dialogue import ModelInputs, Variant
from kernelgen_client.models.labels import Labels
from kernelgen_client.models.source import ModelMetadata, NodeArg, Source
from kernelgen_client.models.tensors import TYPES
from kernelgen_client.old_formats.index import upgrade_index
from kernelgen_client.tolerance.choice import PrecisionChoice

_GRAPH = ("op", "opset", "inputs", "constants", "nodes")  # the other fields of a config are its outputs and settings
_SHAPE = [OneOf(Whole, (str, type(None)))]
_CODE = {"blob": Whole, "request": str, "signature": optional(str)}
_VARIANT = {
    "apart": [str],
    "fed": [str],
    "ranks": [(str, Whole)],
    "values": [(str, [Whole], str)],
    "cases": [(str, bool)],
}
_METADATA = {x.name: str for x in fields(ModelMetadata)} | {"custom_metadata_map": {str: str}, "version": int}
_LABELS = {"texts": [str], "in_texts": [str], "maps": {str: [OneOf(int, (str,))]}}
_INDEX = {
    "inputs": [{"name": str, "dtype": {names[0] for names in TYPES.values()}, "shape": optional(_SHAPE)}],
    "required": [str],
    "by_rank": [str],
    "by_value": [str],
    "outputs": [str],
    "settings": dict,
    "declared": [{"name": str, "type": str, "shape": optional(_SHAPE)}],
    "metadata": _METADATA,
    "runtimes": {str: _CODE},
    "programs": [{"target": str, "variant": _VARIANT, "code": _CODE, "buffers": [Whole], "checksums": [optional(str)]}],
}


class Signed(NamedTuple):
    """An artifact, with the digest of the request that it answered."""

    blob: int
    request: str
    signature: str | None


class StoredProgram(NamedTuple):
    """The code and the weights for one target and one kind of call."""

    target: str
    variant: Variant
    code: Signed
    buffers: list[int]  # the blob of each buffer that the manifest's `arena` lists
    checksums: list[str | None]  # of those buffers, by the runtime, if it has the entry for that


class Index(NamedTuple):
    inputs: ModelInputs
    outputs: list[str]
    settings: dict[str, Any]
    declared: dict[str, NodeArg]
    metadata: ModelMetadata
    runtimes: dict[str, Signed]  # by each architecture's base target
    programs: list[StoredProgram]
    choice: PrecisionChoice | None
    labels: Labels
    attachments: dict[str, int]  # their blobs, by their names

    @classmethod
    def of(
        cls,
        source: Source,
        inputs: ModelInputs,
        runtimes: dict[str, Signed],
        programs: list[StoredProgram],
        attachments: dict[str, int],
    ) -> "Index":
        outputs = list(source.config["outputs"])
        settings = {name: x for name, x in source.config.items() if name not in (*_GRAPH, "outputs")}
        declared = {name: source.declared[name] for name in (*inputs.declared, *outputs) if name in source.declared}
        labels = source.labels.of(outputs)
        return cls(
            inputs, outputs, settings, declared, source.metadata, runtimes, programs, source.choice, labels, attachments
        )

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(entry.target for entry in self.programs))

    def encode(self) -> dict[str, Any]:
        labels = {"labels": self.labels._asdict()} if self.labels != Labels() else {}
        return labels | {
            "inputs": list(self.inputs.declared.values()),
            **{name: sorted(getattr(self.inputs, name)) for name in ("required", "by_rank", "by_value")},
            "outputs": self.outputs,
            "settings": self.settings,
            **({"choice": self.choice._asdict()} if self.choice else {}),
            **({"attachments": self.attachments} if self.attachments else {}),
            "declared": list(map(asdict, self.declared.values())),
            "metadata": asdict(self.metadata),
            "runtimes": {target: code._asdict() for target, code in self.runtimes.items()},
            "programs": [
                x._asdict() | {"variant": x.variant._asdict(), "code": x.code._asdict()} for x in self.programs
            ],
        }

    @classmethod
    def decode(cls, reader: Reader) -> "Index":
        """Check and read the index. Keys that this version does not know are passed over."""
        index = reader.index
        try:
            if reader.version == 1:
                upgrade_index(index)
            check_shape(index, _INDEX, "index")
            choice = PrecisionChoice.decode(index["choice"]) if "choice" in index else None
            labels = _labels(index["labels"]) if "labels" in index else Labels()
            attachments = index.get("attachments", {})
            check_shape(attachments, {str: Whole}, "index['attachments']")
        except ValueError as error:
            raise reader.damaged(str(error)) from None
        inputs = ModelInputs(
            declared={x["name"]: x for x in index["inputs"]},
            required=frozenset(index["required"]),
            by_rank=frozenset(index["by_rank"]),
            by_value=frozenset(index["by_value"]),
        )
        declared = {x["name"]: NodeArg(x["name"], x["type"], x["shape"] or []) for x in index["declared"]}
        metadata = ModelMetadata(**{name: index["metadata"][name] for name in _METADATA})
        runtimes = {target: _signed(code) for target, code in index["runtimes"].items()}
        programs = list(map(_program, index["programs"]))
        if not inputs.required | inputs.by_rank | inputs.by_value <= inputs.declared.keys() <= declared.keys():
            raise reader.damaged("its index names an input that it does not describe")
        used = [*attachments.values(), *(code.blob for code in runtimes.values())]
        used += [blob for program in programs for blob in (program.code.blob, *program.buffers)]
        if not programs or max(used) >= len(reader.blobs):
            raise reader.damaged("its index has no program, or names a blob that is not there")
        return cls(
            inputs,
            index["outputs"],
            index["settings"],
            declared,
            metadata,
            runtimes,
            programs,
            choice,
            labels,
            attachments,
        )


def _labels(stored: dict[str, Any]) -> Labels:
    check_shape(stored, _LABELS, "index['labels']")
    labels = Labels(*(stored[name] for name in Labels._fields))
    if any(len(set(map(type, each))) != 1 for each in labels.by_output().values()):
        raise ValueError("its index has an output with no labels, or with labels of two types")
    return labels


def _program(stored: dict[str, Any]) -> StoredProgram:
    variant = Variant(*(_frozen(stored["variant"][name]) for name in Variant._fields))
    return StoredProgram(stored["target"], variant, _signed(stored["code"]), stored["buffers"], stored["checksums"])


def _signed(code: dict[str, Any]) -> Signed:
    return Signed(*(code[name] for name in Signed._fields))


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
