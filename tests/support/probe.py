"""A kernel written in C (probe.c) that records which thread ran each task, for testing the pool by itself."""

import functools
import platform
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from kernelgen.backend import emit
from kernelgen.backend.link import link
from kernelgen.config.signature import Argument, Signature
from kernelgen.hardware.targets import TARGETS
from kernelgen.runtime import layout, library
from kernelgen_client import host, kernel
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.fetching.bundle import Bundle
from kernelgen_client.fetching.protocol import Request
from kernelgen_client.loading import runtime
from release import frozen
from support import needs

SOURCE = Path(__file__).with_suffix(".c")
SIGNATURE = Signature((Argument("settings", "input", "s64", (8,)), Argument("rows", "inout", "s64", ("row_count", 4))))
RUNS, THREAD, FLOAT_MODE, FAULTS = range(4)
DELAY = 5  # its place in the settings. A test may lower it during a call
MUCH = 10**9  # work that is worth every thread


def runtime_object(target):
    return emit.to_object(library.generate(TARGETS[target], "runtime"), TARGETS[target])


def _artifact(elf_object, prefix, **manifest):
    image, symbols = link(elf_object)
    entries = {name.removeprefix(f"{prefix}_"): offset for name, offset in symbols.items()}
    return {"abi": 1, "config": {"op": "probe"}, "target": host.base_target(), "entries": entries, **manifest}, image


@functools.cache
def runtime_artifact():
    return _artifact(runtime_object(host.base_target()), "runtime", layout=layout.describe())


def released_runtime():
    """The release's runtime, whose records have version 1."""
    bundle = Bundle(frozen.FIXTURES / "model.bundle")
    return Artifact.decode(bundle.get(Request(runtime.CONFIG, host.base_target())).artifact)


@functools.cache
def compiled(source):
    """A kernel written in C, whose entries start with the file's name. Its manifest lacks the signature."""
    flags = ["-O1", "-fPIE", "-ffreestanding", "-fno-stack-protector"]
    flags += ["-mno-outline-atomics"] if platform.machine() == "aarch64" else []
    with tempfile.NamedTemporaryFile(suffix=".o") as file:
        subprocess.run([needs.program("gcc"), *flags, "-c", source, "-o", file.name], check=True)
        return _artifact(Path(file.name).read_bytes(), source.stem)


def artifact():
    manifest, image = compiled(SOURCE)
    return manifest | SIGNATURE.describe(), image


@functools.cache
def load():
    return kernel.load(*artifact(), runtime_artifact)


def settings(phases=1, tasks=64, work=MUCH, shared_bytes=0, thread_bytes=0, delay=0, status=0, heavy=()):
    """`heavy` lists the phases that share all the work; by default all do."""
    mask = sum(1 << phase for phase in heavy)
    return np.array([phases, tasks, work, shared_bytes, thread_bytes, delay, status, mask], np.int64)


def run_phases(phases=1, tasks=64, on=None, **others):
    """Each phase's rows, after checking that each task ran once, in its phase, with sound scratch.

    `on` is the loaded probe, if not the usual one.
    """
    rows = np.zeros((phases, tasks, 4), np.int64)
    (on or load())(settings=settings(phases, tasks, **others), rows=rows.reshape(-1, 4))
    exists = np.arange(tasks) < np.resize([tasks, tasks // 2, 0, 1], phases)[:, None]
    assert np.array_equal(rows[..., RUNS], exists)
    assert not rows[..., FAULTS].any()
    return [rows[phase][exists[phase]] for phase in range(phases)]


def run(*arguments, **options):
    """The rows of all the tasks."""
    return np.concatenate([np.zeros((0, 4), np.int64), *run_phases(*arguments, **options)])


def threads_seen(wanted, attempts=200, **options):
    """The most threads that took part in one call. A thread joins only if it is run in time, so calls get longer."""
    most = 0
    for attempt in range(1, attempts + 1):
        most = max(most, len(set(run(delay=100_000 * attempt, **options)[:, THREAD])))
        if most >= wanted:
            break
    return most
