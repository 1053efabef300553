"""The vector language that every kernel is written in, and the only code that knows LLVM's IR."""

from kernelgen.lang.convert import narrow, rint, widen
from kernelgen.lang.function import CACHE_LINE, Function, Module, Var
from kernelgen.lang.lanes import concatenate, interleave, reduce, split, transpose
from kernelgen.lang.memory import (
    View,
    atomic_load,
    atomic_store,
    atomic_update,
    compare_exchange,
    first_lanes,
    load,
    prefetch,
    store,
)
from kernelgen.lang.value import (
    Bool,
    Int,
    Operand,
    Value,
    ceil_div,
    clamp,
    equal,
    fma,
    maximum,
    minimum,
    round_up,
    select,
)

__all__ = [
    "CACHE_LINE", "Bool", "Function", "Int", "Module", "Operand", "Value", "Var", "View", "atomic_load",
    "atomic_store", "atomic_update", "ceil_div", "clamp", "compare_exchange", "concatenate", "equal", "first_lanes",
    "fma", "interleave", "load", "maximum", "minimum", "narrow", "prefetch", "reduce", "rint", "round_up", "select",
    "split", "store", "transpose", "widen",
]  # fmt: skip
