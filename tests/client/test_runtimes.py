"""Stored runtimes, several in one process, and whose runtime a client may run."""

import copy
import os

import pytest

from kernelgen.runtime import layout
from kernelgen_client import Client, LoadError, ServiceError, TrustError, base_client, host, kernel
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.fetching.bundle import write_bundle
from kernelgen_client.fetching.protocol import Request, sha256
from kernelgen_client.loading import runtime
from kernelgen_service.signing import Signer
from support import probe
from support.kernels import threads
from support.services import assert_multiplies, isolated, matmul, shared  # noqa: F401

CONFIG = matmul(3)
KERNEL, RUNTIME = Request(CONFIG, host.base_target()), Request(runtime.CONFIG, host.base_target())
OURS, THEIRS = (Signer.parse(letter * 43 + b"=", "a test key") for letter in (b"A", b"Q"))


def test_what_stored_models_read_never_moves():
    """Their walkers call the C library through the state, and their tables lay out each kernel's record."""
    released, today = probe.released_runtime()[0]["layout"]["records"], layout.describe()["records"]
    through_libc = released["State"].index("syscall") + 1
    assert today["State"][:through_libc] == released["State"][:through_libc]
    assert today["Kernel"] == [*released["Kernel"], "work"]


def test_a_runtime_that_needs_more_says_to_upgrade():
    manifest, image = copy.deepcopy(probe.runtime_artifact())
    manifest["layout"]["records"]["State"].append("unheard")
    with pytest.raises(LoadError, match=r"needs 'unheard'.*upgrade the client"):
        runtime.load(manifest, image)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_thread_count_and_forks_reach_every_loaded_runtime():
    both = [probe.load(), kernel.load(*probe.artifact(), probe.released_runtime)]
    assert both[0]._binding.runtime is not both[1]._binding.runtime
    with threads(1):
        assert [probe.threads_seen(2, attempts=5, on=loaded) for loaded in both] == [1, 1]
    with threads(2):
        assert [probe.threads_seen(2, on=loaded) for loaded in both] == [2, 2]
        if not (child := os.fork()):
            try:
                os._exit(sum(probe.threads_seen(2, attempts=50, on=loaded) for loaded in both))
            finally:
                os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 4


@pytest.fixture
def bundled(tmp_path, monkeypatch):
    """Makes offline clients with bundles of their own, in a process in which no client has a runtime yet."""
    monkeypatch.setattr(base_client, "_runtime_answers", {})
    answers = {request.digest(): Client(shared().url).service.fetch(request) for request in (KERNEL, RUNTIME)}

    def answer(request, signer, padding=b""):
        manifest, image = Artifact.decode(answers[request.digest()].artifact)
        artifact = Artifact(manifest, image + padding).encode()
        signature = signer and signer.sign(request.digest(), sha256(artifact))
        return request, answers[request.digest()]._replace(artifact=artifact, signature=signature)

    def make(trusts, runtime=None):
        """`runtime` is its signer, and bytes that make it another one; with None the bundle has no runtime."""
        write_bundle(tmp_path / "bundle", [answer(KERNEL, trusts), *([answer(RUNTIME, *runtime)] if runtime else [])])
        return Client(bundle=tmp_path / "bundle", public_key=trusts and trusts.public_key, offline=True)

    return make


def runtime_of(user):
    loaded = user.kernel(CONFIG)
    assert_multiplies(loaded)
    return loaded._binding.runtime


@pytest.mark.parametrize("other", [None, THEIRS], ids=["unsigned", "another key"])
def test_a_keyed_client_never_runs_a_runtime_that_its_keys_did_not_sign(other, bundled):
    foreign = runtime_of(bundled(other, (other, b"\0")))
    with pytest.raises(ServiceError, match="offline"):
        bundled(OURS).kernel(CONFIG)
    with pytest.raises(TrustError, match="not signed"):
        bundled(OURS, (other, b"\0")).kernel(CONFIG)
    own = runtime_of(bundled(OURS, (OURS,)))
    assert own is not foreign
    assert runtime_of(bundled(OURS)) is own


def test_clients_with_identical_runtimes_share_one(bundled):
    users = [bundled(None, (None,)), bundled(OURS, (OURS,)), bundled(THEIRS, (THEIRS,)), Client(shared().url)]
    assert len({runtime_of(user) for user in users}) == 1


def test_a_client_that_cannot_get_a_runtime_takes_one_that_passes_its_checks(bundled):
    with pytest.raises(ServiceError, match="offline"):
        bundled(None).kernel(CONFIG)
    first = runtime_of(bundled(None, (OURS,)))  # it checks no signature, but there is one
    assert runtime_of(bundled(None)) is runtime_of(bundled(OURS)) is first
