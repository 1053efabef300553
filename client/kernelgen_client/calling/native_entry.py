"""The fast way into a kernel: the runtime's native entry, and the table that describes a binding to it.

The entry takes the calls whose arguments can be used as they are. It hands every other call, a faulty one included, to
`CpuBinding.call`, so that one place decides what is accepted and words the errors.
"""

import ctypes
import warnings
from collections.abc import Callable
from functools import cache
from itertools import combinations
from typing import Any

import numpy as np

from kernelgen_client.calling import dlpack
from kernelgen_client.calling.arguments import CheckedArgument, Parameter, address_of, extent_of
from kernelgen_client.calling.cpu_binding import CpuBinding
from kernelgen_client.calling.size_steps import SizeSteps
from kernelgen_client.loading.runtime import Runtime

_CONVENTIONS = {"enter": 0x82, "bind": 0x08}  # METH_FASTCALL | METH_KEYWORDS, and METH_O
_PYARRAY_EMPTY = 184  # its place in NumPy's table of C functions

_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


class _ArrayFields(ctypes.Structure):
    """NumPy's PyArrayObject."""

    _fields_ = (
        ("references", ctypes.c_ssize_t),
        ("type", ctypes.c_size_t),
        ("data", ctypes.c_size_t),
        ("ndim", ctypes.c_int),
        ("shape", ctypes.POINTER(ctypes.c_ssize_t)),
        ("strides", ctypes.POINTER(ctypes.c_ssize_t)),
        ("base", ctypes.c_size_t),
        ("dtype", ctypes.c_size_t),
        ("flags", ctypes.c_int),
    )


class _Table(np.ndarray[Any, Any]):
    """The native function's `self`: its words, and the objects whose addresses they hold."""

    keeps: object


def function(binding: CpuBinding) -> Callable[..., Any]:
    layout = binding.runtime.layout
    if (
        not is_usable()
        or any(parameter.is_list or parameter.role == "const" for parameter in binding.free.values())
        or len(binding.parameters) > layout["max_arguments"]
    ):
        return binding.call
    sizes = SizeSteps(binding)
    operations = layout["size_operations"]
    if len(sizes.block) > layout["max_slots"] or any(step.operation not in operations for step in sizes.steps):
        return binding.call
    return native_function(binding.runtime, "enter", *_table(binding, sizes))


def native_function(runtime: Runtime, entry: str, words: list[int], keeps: object) -> Callable[..., Any]:
    """One of the runtime's entries as a Python function of these words, which `keeps` what they point to alive."""
    table = np.array(words, np.int64).view(_Table)
    table.keeps = keeps
    native: Callable[..., Any] = _new_function(ctypes.addressof(_definition(runtime, entry)), table, None)
    return native


@cache
def is_usable() -> bool:
    """True if the entry knows the layouts of these objects. Otherwise it warns, once."""
    if _layouts_are_known():
        return True
    import sysconfig

    python = "free-threaded Python" if sysconfig.get_config_var("Py_GIL_DISABLED") else "this Python"
    warnings.warn(
        f"kernelgen's native call entry does not know the object layouts of {python} with NumPy {np.__version__}, "
        "so each call checks its arguments in Python, which takes tens of microseconds",
        RuntimeWarning,
        stacklevel=1,
    )
    return False


def _layouts_are_known() -> bool:
    """Whether this Python and NumPy lay out their objects as the entry expects."""
    array, scalar = np.zeros((3, 5), np.float32)[:2, 1:], np.int32(0x12345678)
    if object.__basicsize__ != _ArrayFields.data.offset or int(np.__version__.partition(".")[0]) > 2:
        return False
    fields = _ArrayFields.from_address(id(array))
    found = fields.type, fields.data, fields.ndim, fields.dtype, fields.flags
    return (
        found == (id(np.ndarray), address_of(array), 2, id(array.dtype), array.flags.num)
        and (*fields.shape[:2], *fields.strides[:2]) == (*array.shape, *array.strides)
        and ctypes.c_int32.from_address(id(scalar) + object.__basicsize__).value == scalar
    )


@cache
def _definition(runtime: Runtime, entry: str) -> _MethodDefinition:
    definition = _MethodDefinition(b"kernel", runtime.entries[entry], _CONVENTIONS[entry], None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # functions point to it until the process ends
    return definition


@cache
def pyarray_empty() -> int:
    core = np._core if int(np.__version__.partition(".")[0]) >= 2 else np.core  # type: ignore[attr-defined,unused-ignore]
    table = dlpack.capsule_pointer(core._multiarray_umath._ARRAY_API, None)
    return ctypes.c_size_t.from_address(table + 8 * _PYARRAY_EMPTY).value


def _table(binding: CpuBinding, sizes: SizeSteps) -> tuple[list[int], object]:
    runtime = binding.runtime
    keeps = []

    def kept(words: Any) -> int:
        keeps.append(np.array(words, np.int64))
        return address_of(keeps[-1])

    # Free parameters come first, the positional ones before the others.
    names = list(dict.fromkeys([*binding.positional, *binding.free, *binding.checked]))
    parameters = [binding.parameters[name] for name in names]
    size_slots = binding.manifest["sizes"]
    records = []
    for parameter in parameters:
        shape = kept([~size_slots[size] if isinstance(size, str) else size for size in parameter.shape])
        fields = _describe(parameter, binding.checked.get(parameter.name)) | {"shape": shape}
        records.append(runtime.record("Parameter", fields))
    pairs = [
        runtime.record("Pair", {"first": i, "second": j, "may_alias": a.name in b.may_alias or b.name in a.may_alias})
        for (i, a), (j, b) in combinations(enumerate(parameters), 2)
        if a.name in binding.free and (a.written or b.written)
    ]
    steps = []
    for step in sizes.steps:
        code = runtime.layout["size_operations"].index(step.operation)
        steps.append(runtime.record("SizeStep", step._asdict() | {"operation": code}))
    fallback = binding.call
    call = {
        "state": runtime.state,
        "kernel": address_of(binding.entry_table),
        "fallback": id(fallback),
        "block": kept(sizes.block),
        "slots": len(sizes.block),
        "parameters": kept(records),
        "positional": len(binding.positional),
        "free": len(binding.free),
        "known": len(parameters),
        "pairs": kept(pairs),
        "pair_count": len(pairs),
        "outputs": kept([names.index(parameter.name) for parameter in binding.outputs]),
        "output_count": len(binding.outputs),
        "array_type": id(np.ndarray),
        "float_type": id(float),
        "int_type": id(int),
        "tuple_items": tuple.__basicsize__,
        "PyArray_Empty": pyarray_empty(),
        "size_steps": kept(steps),
        "size_step_count": len(steps),
    }
    return runtime.record("Call", call), (keeps, fallback)


def _describe(parameter: Parameter, argument: CheckedArgument | None) -> dict[str, int]:
    extents = [extent_of(view) for view in argument.views if view.size] if argument else []
    return {
        "name": id(parameter.name),
        "dtype": id(parameter.dtype),
        "scalar_type": id(parameter.dtype.type),
        "is_f32": parameter.dtype == np.float32,
        "is_s32": parameter.dtype == np.int32,
        "item_shift": parameter.dtype.itemsize.bit_length() - 1,
        "ndim": len(parameter.shape),
        "slot": parameter.slot,
        "strided": parameter.strided,
        "written": parameter.written,
        "optional": parameter.role == "output",
        "object": id(argument.given) if argument else 0,
        "low": min((low for low, _ in extents), default=0),
        "high": max((high for _, high in extents), default=0),
    }
