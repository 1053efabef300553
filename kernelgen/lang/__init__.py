"""The vector language that every kernel is written in, and the only code that knows LLVM's IR."""

from kernelgen.lang.convert import narrow, narrow_exactly, rint, widen
from kernelgen.lang.dot import add_pairs, dot, matrix_dot, small_dot
from kernelgen.lang.function import CACHE_LINE, Function, Module, Var
from kernelgen.lang.lanes import any_lane, concatenate, in_step, interleave, reduce, split, transpose, transpose_blocks
from kernelgen.lang.memory import (
    View,
    atomic_load,
    atomic_store,
    atomic_update,
    compare_exchange,
    first_lanes,
    forget_memory,
    load,
    load_constant,
    prefetch,
    store,
)
from kernelgen.lang.numeric import ceil_div, clamp, equal, fma, known, maximum, minimum, round_up, select
from kernelgen.lang.permute import look_up, permute
from kernelgen.lang.value import Bool, Int, Numeric, Value

__all__ = [
    "CACHE_LINE", "Bool", "Function", "Int", "Module", "Numeric", "Value", "Var", "View", "add_pairs", "any_lane",
    "atomic_load",
    "atomic_store", "atomic_update", "ceil_div", "clamp", "compare_exchange", "concatenate", "dot", "equal",
    "first_lanes", "fma", "forget_memory", "in_step", "interleave", "known", "load", "load_constant", "look_up",
    "matrix_dot", "maximum", "minimum", "narrow", "narrow_exactly", "permute", "prefetch", "reduce", "rint", "round_up",
    "select", "small_dot", "split", "store", "transpose", "transpose_blocks", "widen",
]  # fmt: skip
