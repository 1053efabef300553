"""What a kernel takes in memory: its code and its scratch. The figures come from its plan; nothing is run."""

import ctypes
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from benchmarks import suites
from benchmarks.record import Row
from benchmarks.suites import Case
from kernelgen_client import Client, host_targets
from kernelgen_client.loading.memory import Code

HUGE = 8192, 8192, 8192
CASES = [
    suites.matmul("f32", 16, 16, 16),
    suites.matmul("f32", *HUGE),
    suites.linear("f32, const weights, GELU", *HUGE, post_ops=suites.GELU),
    suites.any_rows(suites.linear("f32, const weights, runtime m", *HUGE)),
    suites.bf16("const weights", *HUGE),
    suites.int8("const weights", *HUGE),
    suites.compressed("runtime m", *HUGE, "u4", 128),
    suites.conv("3×3 convolution", 64, 256, 56, 256),
    suites.shuffle(1, 4096, 14, 4, "nChw16c"),
    suites.rnn("lstm", 100, 16, 256, 256),
]


class Footprint(NamedTuple):
    """A kernel's sizes in bytes."""

    code: int
    packed: int
    shared: int
    thread: int


def footprint(client: Client, case: Case) -> Footprint:
    manifest, image = client.artifact(case.config, host_targets()[0])
    code = Code(image)
    block = np.zeros(manifest["slots"], np.int64)
    plan = np.zeros(4, np.int64)
    for name, slot in manifest["sizes"].items():
        block[slot] = case.sizes[name]
    entries = {name: code.address + offset for name, offset in manifest["entries"].items()}
    packed = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(entries["packed_size"])(block.ctypes)
    ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)(entries["plan"])(block.ctypes, plan.ctypes)
    _phases, shared, thread, _work = plan.tolist()
    return Footprint(manifest["code_size"], packed, shared, thread)


def measure(client: Client) -> Iterator[Row]:
    for case in CASES:
        sizes = footprint(client, case)
        yield {
            "kernel": case.name,
            "code, kB": sizes.code / 1e3,
            "scratch a thread, kB": sizes.thread / 1e3,
            "shared scratch, kB": sizes.shared / 1e3,
        }
