"""A model's weights as its calls read them, for any CPU target."""

from collections.abc import Callable

from kernelgen_client import host
from kernelgen_client.calling.arguments import Array
from kernelgen_client.errors import ServiceError
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.fetching.protocol import Request
from kernelgen_client.loading import runtime
from kernelgen_client.models.program import Program
from kernelgen_client.models.source import Source

Fetch = Callable[[Request], Artifact]


def packed_weights(artifact: Artifact, source: Source, fetch: Fetch) -> list[Array]:
    """The bytes of each buffer that the manifest's `arena` lists."""
    loader = artifact if artifact.manifest["target"] in host.host_targets() else _loader(artifact, fetch)
    return Program(loader, host_runtime(fetch), source.supply, None).buffers()


def host_runtime(fetch: Fetch) -> runtime.Runtime:
    return runtime.load(*fetch(Request(runtime.CONFIG, host.base_target(), host.cpu_model())))


def _loader(artifact: Artifact, fetch: Fetch) -> Artifact:
    """Fetch code for this host that packs the weights in the formats of the artifact's target."""
    manifest = artifact.manifest
    here = next(iter(host.host_targets()), host.base_target())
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
