"""Running a compiled file: its code is checked and copied, and its weights are used where they lie."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from kernelgen_client import host
from kernelgen_client.errors import LoadError, TrustError
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.fetching.trust import Trust
from kernelgen_client.kgm.index import Index, Signed, StoredProgram
from kernelgen_client.kgm.layout import SUFFIX, Reader, has_suffix
from kernelgen_client.kgm.watching import FileWatch
from kernelgen_client.loading import runtime
from kernelgen_client.models.dialogue import Feeds, Findings, Variant
from kernelgen_client.models.program import Mapped, Program
from kernelgen_client.models.variants import NoProgram, Variants


class _Attachments(Mapping[str, bytes]):
    """Each is read and checked when it is asked for, so a large tokenizer does not slow the opening."""

    def __init__(self, reader: Reader, blobs: Mapping[str, int]) -> None:
        self._reader = reader
        self._blobs = blobs

    def __getitem__(self, name: str) -> bytes:
        return self._reader.read(self._blobs[name], f"its {name}")

    def __contains__(self, name: object) -> bool:
        return name in self._blobs

    def __iter__(self) -> Iterator[str]:
        return iter(self._blobs)

    def __len__(self) -> int:
        return len(self._blobs)


class CompiledFile:
    """A file's verified contents. Nothing here runs code, so the file may be for any target."""

    def __init__(self, given: Any, trust: Trust) -> None:
        self.reader = Reader(given)
        self.name = self.reader.name
        self.index = Index.decode(self.reader)
        self.attachments: Mapping[str, bytes] = _Attachments(self.reader, self.index.attachments)
        self._trust = trust

    def artifact(self, code: Signed, op: str, target: str) -> Artifact:
        """Read code, and verify that it is signed and has this op and target, whatever the index says."""
        content = self.reader.read(code.blob, f"its code for {target}")
        artifact = self._trust.check(content, code.request, code.signature, target, f"the code in {self.name}")
        if artifact.manifest["config"]["op"] != op or "needs" in artifact.manifest:
            raise self.reader.damaged(f"its code for {target} is not a {op}'s")
        return artifact

    def runtime(self, target: str) -> Artifact:
        base = host.BASES.get(target)
        if base is None or base not in self.index.runtimes:
            raise self.reader.damaged(f"it has no runtime for {target!r:.40}")
        return self.artifact(self.index.runtimes[base], "runtime", base)

    def graph(self, entry: StoredProgram) -> Artifact:
        artifact = self.artifact(entry.code, "graph", entry.target)
        model = artifact.manifest["model"]
        inputs = {x["name"] for x in model["inputs"]}
        outputs = [x["name"] for x in model["outputs"]]
        if outputs != self.index.outputs or not inputs <= {*self.index.inputs.required, *entry.variant.fed}:
            raise self.reader.damaged(f"its code for {entry.target} has other inputs or outputs than its index")
        if not self.index.labels.fit(model["outputs"]):
            raise self.reader.damaged(f"its labels do not fit the outputs of its code for {entry.target}")
        if len(model["arena"]) != len(entry.buffers):
            raise self.reader.damaged(f"its code for {entry.target} needs other weights than it has")
        return artifact

    def check_weights(self, entries: Iterable[StoredProgram]) -> None:
        for number in sorted({number for entry in entries for number in entry.buffers}):
            self.reader.check(number, "weights")

    def check_all(self) -> None:
        """Check every byte and every signature."""
        weights = {number for entry in self.index.programs for number in entry.buffers}
        kinds = dict.fromkeys(weights, "weights") | dict.fromkeys(self.index.attachments.values(), "attachments")
        for number in range(len(self.reader.blobs)):
            self.reader.check(number, kinds.get(number, "code"))
        for entry in self.index.programs:
            self.graph(entry)
        for target in self.index.targets:
            self.runtime(target)

    def choose(self, target: str | None) -> str:
        """The named target, or else the best that this host runs."""
        targets = self.index.targets
        here = host.host_targets()
        wanted = here if target is None else [str(target).strip().lower()]
        chosen = next((name for name in wanted if name in targets), None)
        if chosen is None:
            fault = f"this host runs only {', '.join(here) or 'none'}" if target is None else f"not for {target!r}"
            raise LoadError(f"{self.name} was compiled for {', '.join(map(repr, targets))}, and {fault}")
        host.require(chosen)
        return chosen


class StoredVariants(Variants):
    """A file's programs. The first is loaded at once, and any other when a call first needs it."""

    def __init__(self, given: Any, trust: Trust, target: str | None, threads: int | None, verify: bool) -> None:
        if not (trust.keys or has_suffix(given)):  # so that nobody passes native code off as an ONNX model
            raise TrustError(
                f"the model is a compiled one, which holds native code. Without a public_key it runs only from a path "
                f"that ends with {SUFFIX}"
            )
        self.file = CompiledFile(given, trust)
        self._threads = threads
        super().__init__(self.file.index.inputs)
        self.target = self.file.choose(target)
        self._entries = {entry.variant: entry for entry in self.file.index.programs if entry.target == self.target}
        self._runtime = runtime.load(*self.file.runtime(self.target))
        self._watch = FileWatch(self.file.reader, self._entries.values(), self._runtime)
        if verify:
            self._watch.check_weights()
        first = next(iter(self._entries))
        self._keep(first, self._loaded(first))

    def _make(self, feeds: Feeds, findings: Findings) -> Program:
        variant = self._inputs.variant(feeds, findings)
        if variant in self._entries:
            return self._loaded(variant)
        if variant.cases and variant._replace(cases=()) in self._entries:
            raise NoProgram(
                f"{self.file.name} has no code for the ranks that these inputs lead to. Either the model cannot "
                "run on them, or it has too many cases to store: compile it with `sizes` that fix or bound more"
            )
        causes = [
            *(f"several sizes named {name!r}" for name in variant.apart),
            *(f"a feed for the initializer {name!r}" for name in variant.fed),
            *(f"{name!r} of rank {rank}" for name, rank in variant.ranks),
            *(f"{name!r} = {self._inputs.array(name, feeds).tolist()!s:.80}" for name, _, _ in variant.values),
        ]
        raise NoProgram(
            f"{self.file.name} has no code for a call with {' and '.join(causes) or 'these inputs'}; "
            "compile it with such a call among the sample feeds"
        )

    def _loaded(self, variant: Variant) -> Program:
        entry = self._entries[variant]
        reader = self.file.reader
        places = [(reader.blobs[number].offset, reader.blobs[number].size) for number in entry.buffers]
        weights = Mapped(reader.name, reader.data, places, self._watch.around)
        return Program(self.file.graph(entry), self._runtime, weights, self._threads)
