"""From a model to its file, with the weights packed for any CPU target."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from kernelgen_client import host
from kernelgen_client.base_client import BaseClient
from kernelgen_client.calling.arguments import Array
from kernelgen_client.errors import ArgumentError, ConfigError, ServiceError
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.fetching.files import StrPath, replacing
from kernelgen_client.fetching.protocol import Answer, Request, sha256
from kernelgen_client.fetching.trust import Verified
from kernelgen_client.kgm.index import Index, Signed, StoredProgram
from kernelgen_client.kgm.layout import SUFFIX, Writer, has_suffix
from kernelgen_client.loading import runtime
from kernelgen_client.models.dialogue import Dialogue, Feeds
from kernelgen_client.models.program import Program
from kernelgen_client.models.source import Source

Fetch = Callable[[Request], Artifact]
Sign = Callable[[str, str], str]  # from the digests of a request and an artifact, a signature in base64
Cpus = str | Mapping[str, str] | None  # the model whose tuned schedules to take, for all targets or for each


def check_path(path: StrPath) -> None:
    """Refuse a bad output path before the build. The suffix also keeps the ONNX file from being overwritten."""
    if not has_suffix(path):
        raise ArgumentError(f"{path}: the name of a compiled model ends with {SUFFIX}")
    if not os.path.isdir(os.path.dirname(path) or ".") or (os.path.exists(path) and not os.path.isfile(path)):
        raise ArgumentError(f"{path} is not a file in an existing folder")


def cpu_targets(given: str | Iterable[str] | None) -> list[str]:
    """The named targets, or by default this host's best. One text may hold several, separated by commas or spaces."""
    if given is None:
        return host.host_targets()[:1] or [host.base_target()]
    text = given if isinstance(given, str) else " ".join(map(str, given))
    names = list(dict.fromkeys(text.lower().replace(",", " ").split()))
    if not names or not set(names) <= host.BASES.keys():
        raise ConfigError(f"targets: expected some of the CPU targets {', '.join(host.BASES)}, got {text[:80]!r}")
    return names


def shipping_targets(given: str | Iterable[str] | None) -> list[str]:
    """The named targets. By default a file runs on any CPU of this host's architecture, and at full speed on its like.

    That takes this host's best target, the one that all CPUs have and, on x86-64, the one that almost all have.
    """
    if given is not None:
        return cpu_targets(given)
    base = host.base_target()
    wanted = {*cpu_targets(None), "avx2", base}
    return [name for name in host.BASES if name in wanted and host.BASES[name] == base]


class Compilation:
    def __init__(self, client: BaseClient, cpu: Cpus, sign: Sign | None) -> None:
        """`sign` replaces the service's signatures."""
        self._client = client
        self._cpu = cpu
        self._sign = sign
        self._answers: dict[str, tuple[Request, Verified]] = {}  # by the artifact's key

    def ask(self, config: Mapping[str, Any], target: str) -> Artifact:
        cpu = self._cpu.get(target) if isinstance(self._cpu, Mapping) else self._cpu
        request = Request(config, target, cpu or host.cpu_model())
        verified = self._answer(request)
        self._answers[verified.artifact.manifest["key"]] = request, verified
        return verified.artifact

    def _answer(self, request: Request) -> Verified:
        """The embedded service does not sign, so a client with a key checks the signatures that `sign` makes."""
        client = self._client
        if not (self._sign and client.trust.keys) or client.url or client.offline:
            return client.answer(request)
        from kernelgen_client.fetching.progress import fetch_with_progress  # its `logging` is slow to import

        answer = fetch_with_progress(client.service, request)
        return client.trust.open(request, self._signed(request, answer), "the local key")

    def _signed(self, request: Request, answer: Answer) -> Answer:
        if not self._sign:
            return answer
        return answer._replace(signature=self._sign(request._replace(cpu=answer.cpu).digest(), sha256(answer.artifact)))

    def write(
        self,
        path: StrPath,
        source: Source,
        targets: Sequence[str],
        samples: Sequence[Feeds],
        notes: Mapping[str, str] | None = None,
    ) -> None:
        """Build the model for each target, and write the file. `notes` are more keys for its index.

        Weights are packed for one program at a time, so that memory does not grow with the targets.
        """
        for target in self._cpu if isinstance(self._cpu, Mapping) else ():
            if target not in targets:
                raise ConfigError(f"cpu: {target!r:.40} is none of the targets {', '.join(targets)}")
        dialogues = {target: Dialogue(source, partial(self.ask, target=target)) for target in targets}
        built = {target: dialogue.artifacts(samples, all_ranks=True) for target, dialogue in dialogues.items()}
        bases = {base: self.ask(runtime.CONFIG, base) for base in sorted({host.BASES[x] for x in targets})}
        with replacing(path, 0o644, lasting=True) as file:
            writer = Writer(file)
            runtimes = {base: self._add_code(writer, artifact) for base, artifact in bases.items()}
            programs = []
            for target, artifacts in built.items():
                for variant, artifact in artifacts.items():
                    code = self._add_code(writer, artifact)
                    buffers, checksums = self._add_weights(writer, artifact, source)
                    programs.append(StoredProgram(target, variant, code, buffers, checksums))
            attachments = {name: writer.add(content) for name, content in source.attachments.items()}
            index = Index.of(source, dialogues[targets[0]].inputs, runtimes, programs, attachments)
            writer.finish(index.encode() | dict(notes or {}))

    def _add_code(self, writer: Writer, artifact: Artifact) -> Signed:
        request, (_, answer) = self._answers[artifact.manifest["key"]]
        digest = request._replace(cpu=answer.cpu).digest()
        return Signed(writer.add(answer.artifact), digest, self._signed(request, answer).signature)

    def _add_weights(self, writer: Writer, artifact: Artifact, source: Source) -> tuple[list[int], list[str | None]]:
        """Pack and write the weights. Returns the buffers' blobs, and their checksums."""

        def fetch(request: Request) -> Artifact:
            return self._answer(request).artifact

        buffers = packed_weights(artifact, source, fetch)
        return list(map(writer.add, buffers)), list(map(_host_runtime(fetch).checksum, buffers))


def packed_weights(artifact: Artifact, source: Source, fetch: Fetch) -> list[Array]:
    """The bytes of each buffer that the manifest's `arena` lists."""
    loader = artifact if artifact.manifest["target"] in host.host_targets() else _loader(artifact, fetch)
    return Program(loader, _host_runtime(fetch), source.supply, None).buffers()


def _host_runtime(fetch: Fetch) -> runtime.Runtime:
    return runtime.load(*fetch(Request(runtime.CONFIG, host.base_target(), host.cpu_model())))


def _loader(artifact: Artifact, fetch: Fetch) -> Artifact:
    """Fetch code for this host that packs the weights in the formats of the artifact's target."""
    manifest = artifact.manifest
    (here,) = cpu_targets(None)
    host.require(here)
    loader = fetch(Request(manifest["config"], f"{manifest['target']}@{here}", None, manifest["schedule"]))
    own, other = manifest["model"], loader.manifest["model"]
    if own["arena"] != other["arena"] or any(
        own["kernels"][number]["schedule"] != other["kernels"][number]["schedule"] for number in other["packers"]
    ):
        raise ServiceError(
            f"the model for {manifest['target']} and the code that packs its weights do not match, as after an "
            "upgrade of the service; run `kernelgen cache clear`"
        )
    return loader
