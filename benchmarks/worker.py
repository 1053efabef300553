"""Measuring one part in a new process, since libraries read their thread counts as they load."""

import ctypes
import datetime
import importlib
import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from tqdm import tqdm

from benchmarks import native
from benchmarks.parts import PARTS
from benchmarks.record import Measurement, Unavailable


def measure(name: str) -> Measurement:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure_here, name).result()


def _measure_here(name: str) -> Measurement:
    part = PARTS[name]
    _prepare(part.threads)
    from kernelgen_client import Client, host_targets  # loads NumPy

    try:
        function = getattr(importlib.import_module(f"benchmarks.{part.module}"), part.function)
    except ModuleNotFoundError as error:
        raise Unavailable(f"{error.name} is not installed") from error
    for package in part.packages:
        if not find_spec(package):
            raise Unavailable(f"{package} is not installed")
    # An empty cache holds no tuned schedule.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, Client(cache_dir=folder) as client:
        rows = list(tqdm(function(client, *part.arguments), name, unit=" rows", leave=False, disable=None))
    packages = "kernelgen", "llvmlite", "numpy", *part.packages
    versions: dict[str, str | None] = {package: _version(package) for package in packages}
    if part.module == "compare":
        versions |= importlib.import_module("benchmarks.peers").versions()
    today = datetime.date.today().isoformat()
    return Measurement(date=today, cpu=_cpu(), target=host_targets()[0], versions=versions, rows=rows)


def _version(package: str) -> str:
    return metadata.version({"llama_cpp": "llama-cpp-python"}.get(package, package))


def _prepare(threads: int | None) -> None:
    for variable in list(os.environ):
        if variable.startswith(("KERNELGEN_", "OPENBLAS_")):  # another service, or a BLAS held below its best
            del os.environ[variable]
    if threads:
        os.environ |= {f"{library}_NUM_THREADS": str(threads) for library in ("KERNELGEN", "OMP", "OPENBLAS", "MKL")}
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    newer = native.library("libstdc++.so.6")
    if newer.exists():  # oneDNN needs it, and NumPy would load the system's
        ctypes.CDLL(str(newer))


def _cpu() -> str:
    from kernelgen_client.host import cpu_model

    brand = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1]
    return ", ".join([*brand, cpu_model(), f"{len(os.sched_getaffinity(0))} CPUs"])
