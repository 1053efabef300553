"""The function that Python calls to bind a model's feeds, if their shapes are those that the frame already has.

It takes only arrays that can be used as they are. For any other feeds, faulty ones included, it gives None.
"""

from kernelgen.hardware.dtypes import POINTER, S32, S64
from kernelgen.lang import Bool, Int, Module, Value, View, load, maximum, select
from kernelgen.runtime.entry import ALIGNED, C_CONTIGUOUS, PyArray
from kernelgen.runtime.layout import FrameTensor, RepeatedCall
from kernelgen.runtime.structs import WORD, is_null, null

_MOST_AXES = 16


def define_bind(module: Module, name: str) -> None:
    """Exports a METH_O function of a dict, whose `self` is an array that holds a `RepeatedCall`.

    It writes the addresses of the inputs and of new outputs to the frame, and gives a list of those outputs.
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

    def size(tensor: FrameTensor, axis: Int) -> Value:
        given = View(tensor.pointer("shape"), S64).get(axis)
        return select(given >= 0, given, frame.get(maximum(~given, 0)))

    refuse(python("PyDict_Size", feeds).ne(call["inputs"]))
    for index in f.loop(call["inputs"]):
        tensor = call.tensor(index)
        array = PyArray(python("PyDict_GetItem", feeds, tensor.pointer("name")))
        refuse(is_null(array.base))
        refuse(array["type"].ne(call["array_type"]))
        refuse(array["dtype"].ne(tensor["dtype"]) | load(array.address("ndim"), S32).to(S64).ne(tensor["ndim"]))
        refuse((~load(array.address("flags"), S32) & (ALIGNED | C_CONTIGUOUS)).ne(0))
        for axis in f.loop(tensor["ndim"]):
            refuse(View(array.pointer("shape"), S64).get(axis).ne(size(tensor, axis)))
        frame.set(tensor["register"], array["data"])

    results = python("PyList_New", call["outputs"])
    f.ret_if(is_null(results), null(f))
    shape = View(f.stack(_MOST_AXES * WORD), S64)
    for index in f.loop(call["outputs"]):
        tensor = call.tensor(call["inputs"] + index)
        for axis in f.loop(tensor["ndim"]):
            shape.set(axis, size(tensor, axis))
        dtype = tensor.pointer("dtype")
        python("Py_IncRef", dtype)  # NumPy takes over this reference
        array = PyArray(f.call_pointer(call.pointer("PyArray_Empty"), POINTER, tensor["ndim"], shape.pointer, dtype, 0))
        for _ in f.when(is_null(array.base)):
            python("Py_DecRef", results)
            f.ret(null(f))
        frame.set(tensor["register"], array["data"])
        python("PyList_SetItem", results, index, array.base)
    f.ret(results)
