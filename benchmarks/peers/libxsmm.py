"""libxsmm 1.17's generated small products. It is column-major, so it computes the transposed product."""

import ctypes
import os
from functools import partial

import numpy as np

from benchmarks import native
from benchmarks.peers import operands
from benchmarks.problem import Contender, Problem
from kernelgen.config import Brgemm, Matmul

_LARGEST_SIDE = 128
_Kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)

ctypes.CDLL(str(native.library("libxsmmnoblas.so")), ctypes.RTLD_GLOBAL | os.RTLD_LAZY)
_library = ctypes.CDLL(str(native.library("libxsmm.so.1")))
VERSION = native.library("libxsmm.so.1").resolve().name.removeprefix("libxsmm.so.")


def prepare(problem: Problem, threads: int) -> Contender | None:
    config = problem.config
    src = problem.arguments["src"]
    if not isinstance(config, Matmul | Brgemm) or not operands.is_plain_f32(config) or config.bias:
        return None
    dst = problem.output()
    m, n = dst.shape[-2:]
    k = src.shape[-1]
    if dst.ndim > 2 or max(m, n, k) > _LARGEST_SIDE:
        return None
    reduces = isinstance(config, Brgemm)
    dispatch = _library.libxsmm_smmdispatch_reducebatch_strd if reduces else _library.libxsmm_smmdispatch
    dispatch.restype = _Kernel
    strides = (4 * k * n, 4 * m * k) if reduces else ()
    beta = ctypes.byref(ctypes.c_float(0))
    no_prefetch = ctypes.byref(ctypes.c_int(0))
    kernel = dispatch(n, m, k, *strides, None, None, None, None, beta, None, no_prefetch)
    arrays = problem.arguments["weights"], src, dst, np.array(len(src), np.uint64)
    pointers = [array.ctypes.data_as(ctypes.c_void_p) for array in arrays]  # each keeps its array alive
    return Contender(partial(kernel, *pointers), lambda: dst) if kernel else None
