"""A service on loopback under wrk, and a client's memory as it loads and unloads kernels."""

import argparse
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

from kernelgen_client import Client

CONFIG = {"op": "matmul", "m": None, "n": 768, "k": 768, "weights": {"dtype": "f32", "const": True}}
PARTS = ("hits", "soak", "memory")


@contextlib.contextmanager
def service(folder: Path) -> Iterator[tuple[str, int]]:
    """Its URL and pid."""
    flags = ["--port=0", f"--cache-dir={folder / 'served'}", f"--key-file={folder / 'key'}"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("KERNELGEN_")}
    command = [sys.executable, "-P", "-m", "kernelgen_service", "serve", *flags]
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE) as process:
        try:
            yield json.loads(process.stderr.readline())["url"], process.pid
        finally:
            process.terminate()


def wrk(url: str, connections: int, seconds: int, script: Path | None = None) -> tuple[float, int]:
    """Requests a second, and the number of errors."""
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


def hits(loads: dict[str, tuple[str, Path | None]]) -> None:
    rounds = [{name: wrk(url, 32, 1, script) for name, (url, script) in loads.items()} for _ in range(3)]
    for name in loads:
        rate = statistics.median(each[name][0] for each in rounds)
        ratio = statistics.median(each[name][0] / each["GET /healthz"][0] for each in rounds)
        print(f"{name:24}{rate:8.0f} a second, {ratio:.2f} of /healthz, {sum(e[name][1] for e in rounds)} errors")


def soak(url: str, script: Path | None, seconds: int, pid: int) -> None:
    before = resident_mb(pid)
    rate, errors = wrk(url, 200, seconds, script)
    print(f"200 connections for {seconds} s: {rate:.0f} hits a second, {errors} errors")
    print(f"the service's memory: {before:.1f} MB before, {resident_mb(pid):.1f} MB after")


def memory(client: Client) -> None:
    config = CONFIG | {"n": 64, "k": 64}
    ones = np.ones((64, 64), np.float32)
    for count in range(1, 10_001):
        assert client.kernel(config).bind(weights=ones)(ones)[0, 0] == 64
        if count in (100, 1000, 10_000):
            gc.collect()
            mappings = len(Path("/proc/self/maps").read_text().splitlines())
            print(f"after {count:6} loads and unloads: {resident_mb(os.getpid()):.1f} MB, {mappings} mappings")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--soak-seconds", type=int, default=60)
    options = parser.parse_args()
    parts = options.only or PARTS
    if set(parts) != {"memory"} and not shutil.which("wrk"):
        parser.error("wrk is not installed")
    with tempfile.TemporaryDirectory() as name, service(folder := Path(name)) as (url, pid):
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
        if "hits" in parts:
            hits(loads)
        if "soak" in parts:
            soak(*loads["POST, the artifact"], options.soak_seconds, pid)
        if "memory" in parts:
            memory(client)


if __name__ == "__main__":
    main()
