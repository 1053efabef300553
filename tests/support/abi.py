"""A kernel's C entries, called in this process, for tests of what it plans and packs."""

import ctypes
from collections import namedtuple

import numpy as np

from kernelgen.config import parse
from kernelgen_client.loading.memory import Code
from support.kernels import build, recipe
from support.machines import BEST

Plan = namedtuple("Plan", "phases shared_bytes thread_bytes work")


def aligned_bytes(size):
    room = np.zeros(size + 64, np.uint8)
    return room[-room.ctypes.data % 64 :][:size]


class Entries:
    """`arguments` are dense arrays. Those that no called entry reads may be left out."""

    def __init__(self, config, on=BEST, schedule=None, arguments=None, **sizes):
        built, self.arguments = build(recipe(config, on, schedule)), arguments or {}
        self.manifest, self._code = built.manifest, Code(built.image)
        self.block = np.zeros(self.manifest["slots"], np.int64)
        for argument in self.manifest["arguments"]:
            if argument["name"] in self.arguments:
                self.block[argument["slot"]] = self.arguments[argument["name"]].ctypes.data
        for name, value in (parse(config).signature().with_derived(sizes) | sizes).items():
            self.block[self.manifest["sizes"][name]] = value

    def call(self, name, *parameters, returns=ctypes.c_int64):
        function = ctypes.CFUNCTYPE(returns, *[ctypes.c_int64] * (1 + len(parameters)))
        words = (x.ctypes.data if isinstance(x, np.ndarray) else x for x in (self.block, *parameters))
        return function(self._code.address + self.manifest["entries"][name])(*words)

    def status(self):
        return self.call("plan", np.zeros(4, np.int64), returns=ctypes.c_int32)

    def plan(self):
        result = np.zeros(4, np.int64)
        assert self.call("plan", result, returns=ctypes.c_int32) == 0
        return Plan(*result.tolist())

    def pack(self):
        self.packed = aligned_bytes(self.call("packed_size"))
        self.call("pack", self.packed)
        self.block[self.manifest["packed_slot"]] = self.packed.ctypes.data
        return self.packed
