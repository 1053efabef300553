"""The embedded service's life: started at a miss, replaced when lost, shared, and gone with its last user."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import kernelgen
from kernelgen_client import Client, ServiceError
from kernelgen_client.fetching import embedded
from support.services import PATIENCE, alive, environment, eventually, isolated, matmul, python  # noqa: F401

PRELUDE = """if True:
    import os, signal, sys, threading, numpy as np
    from kernelgen_client import Client, ServiceError
    from kernelgen_client.fetching import embedded

    def total(client, k):
        kernel = client.kernel({"op": "matmul", "m": 2, "n": 4, "k": k})
        assert kernel(np.ones((2, k), "f4"), np.ones((k, 4), "f4")).sum() == 8 * k
        return kernel.key

    def service():
        [process] = embedded._processes.values()
        return process
"""


def test_it_survives_threads_forks_and_its_own_death_and_leaves_with_its_parent(tmp_path):
    code = """
    client = Client()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # as in a daemon. The service must still wait for its workers
    starter = threading.Thread(target=total, args=(client, 1))
    starter.start()
    starter.join()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    first = service()
    ignored = open(f"/proc/{first._child.pid}/status").read().partition("SigIgn:")[2].split()[0]
    assert not int(ignored, 16) >> (signal.SIGCHLD - 1) & 1
    assert os.stat(os.path.dirname(first.socket)).st_mode & 0o777 == 0o700

    if not (child := os.fork()):
        total(client, 2)
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    total(Client(), 3)
    assert service() is first

    os.kill(first._child.pid, signal.SIGKILL)
    total(client, 4)
    assert "llvmlite" not in sys.modules
    print(service()._child.pid, service().socket, flush=True)
    os._exit(0)
    """
    # What is meant for a public service or another client must not get in its way.
    env = {"KERNELGEN_TOKENS": "x", "KERNELGEN_HOST": "0.0.0.0", "KERNELGEN_PORT": "tcp://x", "TMPDIR": tmp_path}
    pid, socket = python(PRELUDE + code, KERNELGEN_CACHE_DIR=tmp_path / "my cäche", **env).split()
    eventually(lambda: not alive(pid))
    assert not Path(socket).parent.exists()
    assert (tmp_path / "my cäche" / "embedded" / "cache.db").exists()


def test_its_answers_end_when_the_compiler_changes(tmp_path):
    copy = shutil.copytree(Path(kernelgen.__file__).parent, tmp_path / "path" / "kernelgen")
    env = {"PYTHONPATH": copy.parent, "KERNELGEN_CACHE_DIR": tmp_path / "cache"}

    def run():
        return python(PRELUDE + "    print(total(Client(), 3), len(embedded._processes))", **env).split()

    (first, started), (again, started_again) = run(), run()
    assert (again, started, started_again) == (first, "1", "0")
    with (copy / "hardware" / "targets.py").open("a") as source:
        source.write("# an upgrade\n")
    assert run()[0] != first


def test_the_contract_counts_as_a_part_of_the_compiler(tmp_path, monkeypatch):
    copy = shutil.copytree(embedded._CONTRACT, tmp_path / "contract")
    before = embedded.installed_compiler()
    monkeypatch.setattr(embedded, "_CONTRACT", copy)
    assert embedded.installed_compiler() == before
    (copy / "cpus.py").write_text("# an upgrade")
    assert embedded.installed_compiler() != before


def test_a_service_that_cannot_start_says_why(tmp_path):
    code = """
    try:
        total(Client(), 3)
    except ServiceError as error:
        print(error)
    """
    (tmp_path / "uvicorn.py").write_text("raise ImportError('a broken install')")
    assert "a broken install" in python(PRELUDE + code, PYTHONPATH=tmp_path, KERNELGEN_CACHE_DIR=tmp_path)


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("KERNELGEN_WORKERS", "many")
    with pytest.raises(ServiceError, match=r"\nKERNELGEN_WORKERS: [^\n]*integer$"):
        Client().kernel(matmul(3))


def test_processes_that_have_it_only_on_their_path_share_one_until_the_last_is_killed(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    (tmp_path / "temporary").mkdir()
    (tmp_path / "uvicorn.py").write_text("raise ImportError('a module of the program')")
    packages = [Path(kernelgen.__file__).parents[1] / folder for folder in ("", "client", "service")]
    code = f"""if True:
        import sys
        sys.path += {[*map(str, packages), *sys.path]}
        from kernelgen_client import Client
        client = Client()
        for _ in sys.stdin:
            client.service.json("GET", "/healthz")
            print(client.service._process.socket, bool(client.service._process._child), flush=True)
    """
    env = environment(TMPDIR=tmp_path / "temporary", KERNELGEN_CACHE_DIR=tmp_path / "cache", PYTHONPATH="")
    command, pipes = [tmp_path / "bare/bin/python", "-c", code], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    users = [subprocess.Popen(command, cwd=tmp_path, env=env, bufsize=0, **pipes) for _ in range(3)]

    def ask(*asked):
        for user in asked:
            user.stdin.write(b"\n")
        return [user.stdout.readline().split() for user in asked]

    try:
        sockets, started = zip(*ask(*users), strict=True)
        assert (len(set(sockets)), started.count(b"True")) == (1, 1)
        users.pop(started.index(b"True")).communicate(timeout=PATIENCE)
        assert ask(*users) == [[sockets[0], b"False"]] * 2
    finally:
        for user in users:
            user.kill()
            user.communicate()
    eventually(lambda: not list((tmp_path / "temporary").iterdir()))
