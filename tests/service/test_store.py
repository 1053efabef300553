"""The disk cache under eviction, restarts and damage. Nothing damaged is served, and the service heals itself."""

import asyncio
import contextlib
import os
import pickle
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from diskcache.core import MODE_BINARY, MODE_PICKLE

from kernelgen_service.catalogue import Catalogue
from kernelgen_service.disk import DiskTier
from kernelgen_service.models import Summary
from kernelgen_service.summaries import Summarised
from support.services import ARTIFACT, Service, alive, eventually, matmul, unprivileged


@contextlib.contextmanager
def database(service):
    with contextlib.closing(sqlite3.connect(service.cache_dir / "service" / "cache.db", isolation_level=None)) as db:
        yield db


def stored(service):
    with database(service) as db:
        return dict(db.execute("SELECT key, value FROM Cache"))


def key_of(answer):
    return answer.headers["Location"].rpartition("/")[2]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_sound_entries_survive_a_restart_and_damaged_ones_are_rebuilt(tmp_path):
    configs = [matmul() for _ in range(6)]
    with Service(tmp_path) as first:
        before = [first.post(config, headers=ARTIFACT) for config in configs]
    sound, flipped, swapped, pickled, misfiled, cut = map(key_of, before)
    values, bystander = stored(first), tmp_path / "bystander"
    bystander.write_bytes(values[misfiled])
    with database(first) as db:
        change = "UPDATE Cache SET value = ?, mode = ifnull(?, mode), filename = ? WHERE key = ?"
        db.execute(
            change,
            (values[flipped][:-9] + bytes([values[flipped][-9] ^ 1]) + values[flipped][-8:], None, None, flipped),
        )
        db.execute(change, (values[sound], None, None, swapped))
        db.execute(change, (pickle.dumps(Trap(tmp_path / "sprung")), MODE_PICKLE, None, pickled))
        db.execute(change, (None, MODE_BINARY, str(bystander), misfiled))
        db.execute(change, (values[cut][:100], None, None, cut))
        db.execute("INSERT INTO Cache (key, raw) VALUES (?, 0)", (pickle.dumps(Trap(tmp_path / "sprung")),))

    with Service(tmp_path) as second:
        listed = second.http.get("/v1/kernels").json()
        assert ([kernel["key"] for kernel in listed["kernels"]], listed["count"]) == ([sound], 1)
        assert listed["unusable"] >= 5
        assert second.http.get(f"/v1/kernels/{flipped}/artifact").status_code == 404
        after = [second.post(config, headers=ARTIFACT) for config in configs]
        assert [answer.status_code for answer in after] == [200] + [201] * 5
        assert [answer.content for answer in after] == [answer.content for answer in before]
        assert second.http.get("/v1/kernels").json()["count"] == 6
        assert second.public_key == first.public_key
        assert values.items() <= stored(second).items()
    assert bystander.exists()
    assert not (tmp_path / "sprung").exists()


def test_simultaneous_searches_read_each_entry_once():
    keys, reads = [f"{index:064}" for index in range(100)], []

    async def read(batch):
        reads.extend(batch)
        await asyncio.sleep(0)
        fields = {"kind": "kernel", "target": "neon", "code_size": 1}
        return [Summarised(Summary(key=key, config={"k": int(key) // 10}, **fields)) for key in batch]

    async def search(catalogue):
        return await asyncio.gather(*(catalogue.search(keys, text, (), 0, 0) for text in ("k=", "k=9", "k=99")))

    assert [listing.matches for listing in asyncio.run(search(Catalogue(read)))] == [100, 10, 0]
    assert reads == keys


def test_a_wrecked_database_and_a_full_disk(tmp_path):
    (tmp_path / "served" / "service").mkdir(parents=True)
    (tmp_path / "served" / "service" / "cache.db").write_bytes(b"not a database" * 1000)
    with Service(tmp_path) as service:
        assert key_of(service.post(matmul())) in stored(service)
        assert (service.cache_dir / "service").stat().st_mode & 0o777 == 0o700

        _, hard = resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (0, hard))  # every write to a file now fails
        config = matmul()
        built = service.post(config)
        assert (built.status_code, service.post(config).status_code) == (201, 200)
        assert key_of(built) not in stored(service)
        report = {"config": config, "target": "sse41", "cpu": "any", "schedule": None}
        assert service.http.post("/v1/tuning", json=report).status_code == 503

        resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (hard, hard))
        eventually(lambda: service.post(config).status_code == 200 and key_of(built) in stored(service))
        assert len(stored(service)) == 2


def test_a_read_only_disk(tmp_path):
    (tmp_path / "served").mkdir(0o500)
    with Service(tmp_path, prefix=unprivileged()) as service:
        config = matmul()
        built = service.post(config)
        assert service.http.get(built.headers["Location"]).status_code == 200
        assert not list(service.cache_dir.iterdir())
        assert service.metric("store_faults_total", tier="disk") > 0
        service.cache_dir.chmod(0o700)
        eventually(lambda: service.post(config) and service.http.get("/v1/kernels").json()["count"] == 1)


def test_the_service_killed_during_a_write(tmp_path):
    kept, lost = matmul(), matmul()
    # Python ignores SIGXFSZ. With its default action, a size limit kills the process in the middle of a write.
    code = "import signal, sys; signal.signal(signal.SIGXFSZ, signal.SIG_DFL); import runpy; del sys.argv[1:5]; "
    prefix = [sys.executable, "-P", "-c", code + "runpy.run_module('kernelgen_service')"]
    with Service(tmp_path, prefix=prefix) as service:
        service.post(kept)
        [worker], log = service.workers(), service.cache_dir / "service" / "cache.db-wal"
        limit = log.stat().st_size + 6000
        resource.prlimit(service.process.pid, resource.RLIMIT_CORE, (0, 0))
        resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (limit, limit))
        with pytest.raises(httpx.TransportError):
            service.post(lost)
        assert (service.process.wait(30), log.stat().st_size) == (-signal.SIGXFSZ, limit)
        eventually(lambda: not alive(worker))
    with Service(tmp_path) as service:
        assert [service.post(config).status_code for config in (kept, lost)] == [200, 201]
        assert service.metric("store_faults_total") == 0


def test_an_evicted_kernel_is_unknown_until_it_is_posted_again(tmp_path):
    with Service(tmp_path, cache_size="48KiB") as service:
        config = matmul()
        path = service.post(config).headers["Location"]
        newer = 0
        while newer < 16 << 10:  # more than the memory and the database's free pages hold
            newer += len(service.post(matmul(), headers=ARTIFACT).content)
        assert service.http.get(path).status_code == 404
        assert service.post(config).headers["Location"] == path


def test_eviction_takes_the_least_recently_used(tmp_path):
    disk = DiskTier(tmp_path / "store", 500_000)
    for index in range(100):
        disk.put(str(index), bytes(20_000))
        assert disk.get("0")
        disk.peek("1")
        assert disk.size() <= 500_000
    assert [name in disk.names() for name in ("0", "1", "50", "80", "99")] == [True, False, False, True, True]
    disk.put("large", bytes(300_000))
    assert disk.size() <= 500_000
    disk.close()


@pytest.mark.parametrize("damage", ["DROP TABLE Cache", "UPDATE Settings SET value = 'x y'", "delete", "overwrite"])
def test_a_database_damaged_while_in_use(tmp_path, damage):
    disk, path = DiskTier(tmp_path / "store", 1 << 20), tmp_path / "store" / "cache.db"
    disk.put("old", b"1")
    if damage == "delete":
        shutil.rmtree(disk.folder)
    elif damage == "overwrite":
        disk.close()
        path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size, b"\xff"))
    else:
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
            db.execute(damage)
    for _ in range(2):  # some damage shows only when the database is opened
        disk.put("new", b"2")
        disk.close()
    assert disk.get("new") == b"2"
    disk.close()


def test_a_database_truncated_while_in_use(tmp_path):
    code = """if True:
        import os, pathlib, sys
        from kernelgen_service.disk import DiskTier
        for index, (files, size) in enumerate([("*.db", 8192), ("*.db", 0), ("*-shm", 0), ("*-wal", 0), ("*.db*", 0)]):
            disk = DiskTier(pathlib.Path(sys.argv[1], str(index)), 1 << 24)
            for name in "abcdef":
                disk.put(name, bytes(50_000))
            disk.close()
            disk.get("a")
            for file in disk.folder.glob(files):
                os.truncate(file, size)
            assert {disk.get(name) for name in "abcdef"} <= {None, bytes(50_000)}
            disk.put("new", b"2")
            assert disk.get("new") == b"2", files
            disk.close()
    """
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr


def test_eight_processes_create_one_cache(tmp_path):
    code = """if True:
        import pathlib, sys
        from kernelgen_service.disk import DiskTier
        print(flush=True)
        input()
        disk = DiskTier(pathlib.Path(sys.argv[1]), 1 << 20)
        for index in range(10):
            disk.put(f"{sys.argv[2]}-{index}", b"x")
    """
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    processes = [subprocess.Popen([sys.executable, "-c", code, tmp_path / "new", str(n)], **pipes) for n in range(8)]
    for process in processes:
        process.stdout.readline()
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda process: process.communicate(b"\n", 60), processes)) == {(b"", b"")}
    disk = DiskTier(tmp_path / "new")
    assert len(disk.names()) == 80
    disk.close()
