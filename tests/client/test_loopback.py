"""With no key, a client talks only to a local service of its own user's or of root's."""

import contextlib
import os
import signal
import socket
import time

import pytest

from kernelgen_client import Client, ServiceError, TrustError, __version__, host
from kernelgen_client.fetching import peers, transport
from kernelgen_client.fetching.protocol import Request, sha256
from support.services import Proxy, assert_multiplies, isolated, matmul, shared  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
CONFIG, STRANGER, OTHER = matmul(3), 54321, 54322
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can listen as another user")
# The address to listen on, and the host in the URL.
PLACES = [("127.0.0.1", "127.0.0.1"), ("127.0.0.1", "localhost"), ("127.0.0.2", "127.0.0.2")]
PLACES += [("::1", "[::1]"), ("::ffff:127.0.0.1", "127.0.0.1")]


@pytest.fixture(scope="module")
def answer():
    """The real service's, as bytes on the wire."""
    artifact, signature, *_ = Client(shared().url).service.fetch(Request(CONFIG, "sse41", host.cpu_model()))
    headers = (
        f"Content-Length: {len(artifact)}\r\nKernelgen-Digest: {sha256(artifact)}\r\nKernelgen-Version: {__version__}"
    )
    return f"HTTP/1.0 200 OK\r\n{headers}\r\nKernelgen-Signature: {signature}\r\n\r\n".encode() + artifact


@contextlib.contextmanager
def listening(user, answer, address="127.0.0.1", habit=None):
    """A process of that user's that gives every connection this answer. Yields its port, and a pipe with what it reads.

    The socket is made here, so the listener may be root's where the process that answers is not.
    """
    try:
        listener = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        listener.bind((address, 0))
    except OSError:
        pytest.skip(f"cannot listen on {address}")
    if habit == "defers":
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 30)
    listener.listen()
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.setuid(user)
            while True:
                time.sleep(0.3 if habit == "is late" else 0)
                with listener.accept()[0] as connection:
                    request = b""
                    while habit != "hurries" and not request.endswith(b"}") and (more := connection.recv(1 << 16)):
                        request += more
                    os.write(writing, request + b"\n")
                    connection.sendall(answer)
        finally:
            os._exit(0)
    os.close(writing)
    try:
        with listener, open(reading, "rb") as heard:
            yield listener.getsockname()[1], heard
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


@pytest.mark.parametrize(("address", "name"), PLACES)
def test_the_users_own_service_is_trusted(answer, address, name):
    with listening(os.geteuid(), answer, address) as (port, _):
        assert Client(f"http://{name}:{port}").artifact(CONFIG, "sse41").image


@pytest.mark.parametrize("habit", ["is late", "defers"])
def test_a_service_that_is_slow_to_accept_is_trusted(answer, habit):
    with listening(os.geteuid(), answer, habit=habit) as (port, _):
        assert Client(f"http://127.0.0.1:{port}").artifact(CONFIG, "sse41").image


@needs_root
@pytest.mark.parametrize(
    ("address", "name", "habit"),
    [*((*place, None) for place in PLACES), (*PLACES[0], "is late"), (*PLACES[0], "defers")],
)
def test_another_users_is_refused_before_it_hears_the_token_or_the_config(answer, address, name, habit, tmp_path):
    with listening(STRANGER, answer, address, habit) as (port, heard):
        with pytest.raises(TrustError, match=rf"another user \(uid {STRANGER}\).*KERNELGEN_PUBLIC_KEY"):
            Client(f"http://{name}:{port}", token="secret").artifact(CONFIG, "sse41")
        assert heard.readline() == b"P\n"
    assert not (tmp_path / "cache").exists()


@needs_root
def test_a_socket_that_is_closed_at_once_does_not_pass_for_roots(answer, monkeypatch):
    monkeypatch.setattr(transport, "FIRST_PAUSE", 0.001)
    with listening(STRANGER, answer, habit="hurries") as (port, _):
        for _ in range(3):
            with pytest.raises((TrustError, ServiceError)):
                Client(f"http://127.0.0.1:{port}").artifact(CONFIG, "sse41")


@needs_root
def test_an_ordinary_user_trusts_itself_and_root(answer, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: OTHER)
    for user in (OTHER, 0):
        with listening(user, answer) as (port, _):
            assert Client(f"http://127.0.0.1:{port}").artifact(CONFIG, "sse41").image
    with listening(STRANGER, answer) as (port, _), pytest.raises(TrustError, match="another user"):
        Client(f"http://127.0.0.1:{port}").artifact(CONFIG, "sse41")


@needs_root
def test_with_a_key_the_user_does_not_matter(answer):
    with listening(STRANGER, answer) as (port, _):
        assert Client(f"http://127.0.0.1:{port}", public_key=shared().public_key).artifact(CONFIG, "sse41").image


def test_every_new_connection_is_checked(monkeypatch):
    with Proxy(shared()) as proxy:
        client = Client(proxy.url)
        assert_multiplies(client.kernel(CONFIG))
        monkeypatch.setattr(peers, "_look_up", lambda local, remote: (STRANGER, 1))
        with pytest.raises(TrustError, match="another user"):
            client.kernel(matmul(4))


def test_a_forwarded_port_needs_the_key(monkeypatch):
    """Its far end is in no table of this network namespace."""
    monkeypatch.setattr(peers, "_TABLES", ())
    with pytest.raises(TrustError, match=r"cannot tell which user .* forwarded .*`kernelgen key`"):
        Client(shared().url).artifact(CONFIG, "sse41")


def test_the_users_that_a_namespace_lacks_are_not_taken_for_nobody(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 65534)
    monkeypatch.setattr(peers, "_look_up", lambda local, remote: (65534, 1))
    monkeypatch.setattr(peers, "_maps_all_users", lambda: False)
    with pytest.raises(TrustError, match="cannot tell which user"):
        Client(shared().url).artifact(CONFIG, "sse41")


@needs_root
def test_a_unix_socket_that_another_user_listens_on_is_refused():
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as connection:
        listener.bind(f"\0{os.urandom(8).hex()}")
        if not (child := os.fork()):
            os.setuid(STRANGER)
            listener.listen()
            os._exit(0)
        os.waitpid(child, 0)
        connection.connect(listener.getsockname())
        with pytest.raises(TrustError, match="has taken the socket"):
            peers.require_own(connection, "the embedded service", time.monotonic() + 1)
