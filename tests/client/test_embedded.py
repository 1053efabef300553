"""The embedded service's life: started at a miss, replaced when lost, gone with its parent."""

import shutil
from pathlib import Path

import kernelgen
from support.services import alive, eventually, python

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
    starter = threading.Thread(target=total, args=(client, 1))
    starter.start()
    starter.join()
    first = service()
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
    with (copy / "targets.py").open("a") as source:
        source.write("# an upgrade\n")
    assert run()[0] != first


def test_a_service_that_cannot_start_says_why(tmp_path):
    code = """
    try:
        total(Client(), 3)
    except ServiceError as error:
        print(error)
    """
    (tmp_path / "uvicorn.py").write_text("raise ImportError('a broken install')")
    assert "a broken install" in python(PRELUDE + code, PYTHONPATH=tmp_path, KERNELGEN_CACHE_DIR=tmp_path)
