"""A service on loopback under wrk, and a client's memory as it loads and unloads kernels."""

import contextlib
import gc
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.record import Row, Unavailable
from kernelgen_client import Client

CONFIG = {"op": "matmul", "m": None, "n": 768, "k": 768, "weights": {"dtype": "f32", "const": True}}
SOAK_CONNECTIONS = 200
SOAK_SECONDS = 60
Loads = dict[str, tuple[str, Path | None]]  # a URL, and the script that makes wrk POST to it


@contextlib.contextmanager
def service(folder: Path) -> Iterator[tuple[str, int]]:
    """Start a service, and yield its URL and pid."""
    flags = ["--port=0", f"--cache-dir={folder / 'served'}", f"--key-file={folder / 'key'}"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("KERNELGEN_")}
    command = [sys.executable, "-P", "-m", "kernelgen_service", "serve", *flags]
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE) as process:
        assert process.stderr
        try:
            yield json.loads(process.stderr.readline())["url"], process.pid
        finally:
            process.terminate()


def wrk(url: str, connections: int, seconds: int, script: Path | None = None) -> tuple[float, int]:
    """Return the requests a second, and the number of errors."""
    if not shutil.which("wrk"):
        raise Unavailable("wrk is not installed")
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", *([f"-s{script}"] if script else []), url]
    report = subprocess.check_output(command, text=True)
    faults = "".join(re.findall(r"(?:Socket errors|responses): (.*)", report + "\n"))
    return float(re.findall(r"Requests/sec:\s*([\d.]+)", report)[0]), sum(map(int, re.findall(r"\d+", faults)))


def post_script(path: Path, target: str, accept: str) -> Path:
    body = json.dumps({"config": CONFIG, "target": target, "cpu": "benchmark"})
    path.write_text(f'wrk.method = "POST"\nwrk.body = [==[{body}]==]\nwrk.headers["Accept"] = "{accept}"\n')
    return path


def resident_mb(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


@contextlib.contextmanager
def serving() -> Iterator[tuple[Client, Loads, int]]:
    """Yield a client of a new service, requests that hit its cache, and its pid."""
    with tempfile.TemporaryDirectory() as name, service(Path(name)) as (url, pid):
        folder = Path(name)
        client = Client(url, cache_dir=folder / "cache")
        kernel = client.kernel(CONFIG)
        loads = {
            "GET /healthz": (f"{url}/healthz", None),
            "POST, the manifest": (f"{url}/v1/kernels", post_script(folder / "m.lua", kernel.target, "*/*")),
            "POST, the artifact": (
                f"{url}/v1/kernels",
                post_script(folder / "a.lua", kernel.target, "application/octet-stream"),
            ),
            "GET, the artifact": (f"{url}/v1/kernels/{kernel.key}/artifact", None),
        }
        yield client, loads, pid


def hits(_embedded: Client) -> Iterator[Row]:
    with serving() as (_, loads, _):
        rounds = [{name: wrk(url, 32, 1, script) for name, (url, script) in loads.items()} for _ in range(3)]
    for name in loads:
        yield {
            "request": name,
            "a second": statistics.median(each[name][0] for each in rounds),
            "relative to /healthz": statistics.median(each[name][0] / each["GET /healthz"][0] for each in rounds),
            "errors": sum(each[name][1] for each in rounds),
        }


def soak(_embedded: Client) -> Iterator[Row]:
    with serving() as (_, loads, pid):
        url, script = loads["POST, the artifact"]
        before = resident_mb(pid)
        rate, errors = wrk(url, SOAK_CONNECTIONS, SOAK_SECONDS, script)
        yield {
            "load": f"{SOAK_CONNECTIONS} connections for {SOAK_SECONDS} s",
            "hits a second": rate,
            "errors": errors,
            "the service before, MB": before,
            "after, MB": resident_mb(pid),
        }


def memory(_embedded: Client) -> Iterator[Row]:
    config = CONFIG | {"n": 64, "k": 64}
    ones = np.ones((64, 64), np.float32)
    with serving() as (client, _, _):
        for count in range(1, 10_001):
            assert client.kernel(config).bind(weights=ones)(ones)[0, 0] == 64
            if count in (100, 1000, 10_000):
                gc.collect()
                mappings = len(Path("/proc/self/maps").read_text().splitlines())
                yield {"loads and unloads": count, "resident, MB": resident_mb(os.getpid()), "mappings": mappings}
