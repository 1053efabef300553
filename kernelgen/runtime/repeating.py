"""The function that Python calls to bind a model's feeds to a frame.

It takes only arrays that can be used as they are, and leaves any others, faulty ones included, to the client.
"""

from collections.abc import Iterator

from kernelgen.hardware.dtypes import POINTER, S32, S64
from kernelgen.lang import Bool, Int, Module, Value, View, load, maximum, select
from kernelgen.runtime.entry import ALIGNED, C_CONTIGUOUS, PyArray
from kernelgen.runtime.layout import FrameTensor, RepeatedCall
from kernelgen.runtime.structs import WORD, is_null, null

_MOST_AXES = 16


def define_bind(module: Module, name: str) -> None:
    """Exports a METH_O function of a dict, whose `self` is an array that holds a `RepeatedCall`. It gives:

    a list  of new outputs, if the feeds have the frame's sizes. The frame then has all the addresses
    True    if they have other sizes, which the frame now has. The caller must evaluate its sizes, and bind again
    False   if two feeds disagree on a size. The frame's sizes are then spoilt
    None    if it does not take these feeds
    """
    f = module.function(name, [POINTER, POINTER], POINTER, export=True)
    call = RepeatedCall(PyArray(f.args[0]).pointer("data"))
    feeds = f.args[1]
    python = call.state.python
    frame = View(call.pointer("frame"), S64)

    def refuse(condition: Bool) -> None:
        for _ in f.when(condition):
            python("Py_IncRef", call.pointer("none"))
            f.ret(call.pointer("none"))

    refuse(python("PyDict_Size", feeds).ne(call["inputs"]))
    differs = f.var(False)
    for tensor, array in _inputs(call, feeds):
        refuse(is_null(array.base))
        refuse(array["type"].ne(call["array_type"]))
        refuse(array["dtype"].ne(tensor["dtype"]) | load(array.address("ndim"), S32).to(S64).ne(tensor["ndim"]))
        refuse((~load(array.address("flags"), S32) & (ALIGNED | C_CONTIGUOUS)).ne(0))
        bounds = View(tensor.pointer("bounds"), S64, (2, 1))
        for axis in f.loop(tensor["ndim"]):
            size = View(array.pointer("shape"), S64).get(axis)
            refuse((size < bounds.get(axis, 0)) | (size > bounds.get(axis, 1)))
            differs.value |= size.ne(_size(frame, tensor, axis))
        frame.set(tensor["register"], array["data"])
    for _ in f.when(differs.value):
        f.ret(python("PyBool_FromLong", _set_sizes(call, feeds, frame).to(S64)))
    f.ret(_new_outputs(call, frame))


def _inputs(call: RepeatedCall, feeds: Value) -> Iterator[tuple[FrameTensor, PyArray]]:
    for index in call.f.loop(call["inputs"]):
        tensor = call.tensor(index)
        yield tensor, PyArray(call.state.python("PyDict_GetItem", feeds, tensor.pointer("name")))


def _size(frame: View, tensor: FrameTensor, axis: Int) -> Value:
    given = View(tensor.pointer("shape"), S64).get(axis)
    return select(given >= 0, given, frame.get(maximum(~given, 0)))


def _set_sizes(call: RepeatedCall, feeds: Value, frame: View) -> Value:
    """Writes the feeds' free sizes to the frame, and then gives true if all feeds agree with those."""
    f = call.f
    for tensor, array in _inputs(call, feeds):
        for axis in f.loop(tensor["ndim"]):
            given = View(tensor.pointer("shape"), S64).get(axis)
            for _ in f.when(given < 0):
                frame.set(~given, View(array.pointer("shape"), S64).get(axis))
    agree = f.var(True)
    for tensor, array in _inputs(call, feeds):
        for axis in f.loop(tensor["ndim"]):
            agree.value &= View(array.pointer("shape"), S64).get(axis).eq(_size(frame, tensor, axis))
    return agree.value


def _new_outputs(call: RepeatedCall, frame: View) -> Value:
    """Returns null from the function if there is no memory for them."""
    f = call.f
    python = call.state.python
    results = python("PyList_New", call["outputs"])
    f.ret_if(is_null(results), null(f))
    shape = View(f.stack(_MOST_AXES * WORD), S64)
    for index in f.loop(call["outputs"]):
        tensor = call.tensor(call["inputs"] + index)
        for axis in f.loop(tensor["ndim"]):
            shape.set(axis, _size(frame, tensor, axis))
        dtype = tensor.pointer("dtype")
        python("Py_IncRef", dtype)  # NumPy takes over this reference
        array = PyArray(f.call_pointer(call.pointer("PyArray_Empty"), POINTER, tensor["ndim"], shape.pointer, dtype, 0))
        for _ in f.when(is_null(array.base)):
            python("Py_DecRef", results)
            f.ret(null(f))
        frame.set(tensor["register"], array["data"])
        python("PyList_SetItem", results, index, array.base)
    return results
