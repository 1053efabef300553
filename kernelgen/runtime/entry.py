"""The function that Python calls: match, check and pass arguments as a `BoundCall` describes them.

It accepts only arguments that can be used as they are, and hands any other call, untouched, to its fallback.
"""

from collections.abc import Callable
from functools import partial

from kernelgen.hardware.dtypes import BOOL, F32, POINTER, S32, S64
from kernelgen.lang import Bool, Function, Int, Module, Value, View, load, maximum, minimum, select, store
from kernelgen.runtime.layout import (
    MAX_ARGUMENTS,
    MAX_SLOTS,
    BoundCall,
    CallParameter,
    KernelEntries,
    Pair,
    PlanRecord,
    SizeStep,
    State,
)
from kernelgen.runtime.phases import make_plan
from kernelgen.runtime.size_steps import run_size_steps
from kernelgen.runtime.structs import WORD, Struct, is_null, null

# A call shorter than this, in cycles, keeps the GIL: handing it over would cost more than it frees.
KEEP_GIL_BELOW = 8000
C_CONTIGUOUS, ALIGNED, _WRITEABLE = 0x1, 0x100, 0x400
_MAX_AXES = 8

Refuse = Callable[[Bool], None]


class PyObject(Struct):
    """`payload` is a tuple's length, or a NumPy scalar's value."""

    fields = ("references", "type", "payload")


class PyArray(Struct):
    """NumPy's PyArrayObject, in which `ndim` and `flags` have 32 bits. The client verifies this layout."""

    fields = ("references", "type", "data", "ndim", "shape", "strides", "base", "dtype", "flags")


class Given(Struct):
    """An argument of this call: the object, the bytes that it spans, and room for it if it is a plain number."""

    fields = ("object", "low", "high", "number")


def define_entry(module: Module, name: str, perform: Function) -> None:
    """Exports a METH_FASTCALL | METH_KEYWORDS function, whose `self` is an array that holds a `BoundCall`."""
    accept = _define_accept(module)
    f = module.function(name, [POINTER, POINTER, S64, POINTER], POINTER, export=True)
    table, args, positional, keywords = f.args
    call = BoundCall(PyArray(table).pointer("data"))
    state = call.state
    given = Given(f.stack(MAX_ARGUMENTS * Given.size()))
    block = f.var(call.pointer("block"))

    def refuse(condition: Bool) -> None:
        for _ in f.when(condition):
            f.ret(state.python("PyObject_Vectorcall", call.pointer("fallback"), args, positional, keywords))

    for index in f.loop(call["known"]):
        for field in ("object", "low", "high"):
            given.neighbour(index)[field] = call.parameter(index)[field]
    _match(call, given, View(args, POINTER), positional, keywords, refuse)
    for _ in f.when(call["free"] > 0):
        bound = View(block.value, S64)
        block.value = f.stack(MAX_SLOTS * WORD)
        for slot in f.loop(call["slots"]):
            View(block.value, S64).set(slot, bound.get(slot))
        for index in f.loop(call["free"]):
            parameter = call.parameter(index)
            argument = given.neighbour(index)
            for present in f.branch(argument.flag("object")):
                if present:
                    refuse(~f.call(accept, call.base, parameter.base, argument.base, block.value))
                else:
                    refuse(~parameter.flag("optional"))
        _check_overlaps(call, given, refuse)
        run_size_steps(SizeStep(call.pointer("size_steps")), call["size_step_count"], View(block.value, S64), refuse)

    result = _collect_outputs(call, given, block.value, accept)
    failed = _run(state, KernelEntries(call.pointer("kernel")), block.value, perform).ne(0)
    for _ in f.when(failed):  # nothing has run, so the fallback may make the call afresh and word the error
        state.python("Py_DecRef", result)
        refuse(True)
    f.ret(result)


def _match(call: BoundCall, given: Given, args: View, positional: Value, keywords: Value, refuse: Refuse) -> None:
    """Puts each argument with its parameter."""
    f = call.f
    state = call.state
    refuse(positional > call["positional"])
    for index in f.loop(positional):
        given.neighbour(index)["object"] = args.get(index)
    for _ in f.when(~is_null(keywords)):
        for index in f.loop(PyObject(keywords)["payload"]):
            name = View(keywords + call["tuple_items"], POINTER).get(index)
            found = f.var(-1)
            for candidate in f.loop(call["free"]):
                found.value = select(call.parameter(candidate)["name"].eq(name.to(S64)), candidate, found.value)
            for _ in f.when(found.value < 0):  # a name that was made at run time is not interned
                for candidate in f.loop(call["free"]):
                    order = state.python("PyUnicode_Compare", name, call.parameter(candidate).pointer("name"))
                    found.value = select(order.eq(0), candidate, found.value)
            refuse(found.value < 0)
            refuse(given.neighbour(found.value).flag("object"))
            given.neighbour(found.value)["object"] = args.get(positional + index)


def _define_accept(module: Module) -> Function:
    """`bool accept(call, parameter, given, block)`: checks one argument, and fills in its slots, sizes and extent."""
    f = module.function("accept", [POINTER] * 4, BOOL)
    call = BoundCall(f.args[0])
    parameter = CallParameter(f.args[1])
    given = Given(f.args[2])
    block = View(f.args[3], S64)
    array = PyArray(given.pointer("object"))
    slots = block.at(parameter["slot"])

    refuse = partial(f.ret_if, value=False)

    for _ in f.when(array["type"].ne(call["array_type"])):
        refuse(parameter["ndim"].ne(0))
        slots.set(0, _number(call, parameter, given, refuse).to(S64))
        f.ret(True)
    ndim = parameter["ndim"]
    flags = load(array.address("flags"), S32).to(S64)
    needed = ALIGNED | select(parameter.flag("written"), _WRITEABLE, 0)
    needed |= select(parameter.flag("strided"), 0, C_CONTIGUOUS)
    refuse(array["dtype"].ne(parameter["dtype"]) | load(array.address("ndim"), S32).to(S64).ne(ndim))
    refuse((flags & needed).ne(needed))

    shape = View(array.pointer("shape"), S64)
    size = f.var(f.const(1) << parameter["item_shift"])
    for axis in f.loop(ndim):
        found, expected = shape.get(axis), View(parameter.pointer("shape"), S64).get(axis)
        for fixed in f.branch(expected >= 0):
            if fixed:
                refuse(found.ne(expected))
            else:
                refuse((block.get(~expected) >= 0) & block.get(~expected).ne(found))
                block.set(~expected, found)
        size.value *= found
    slots.set(0, array["data"])
    f.ret_if(size.value.eq(0), True)  # its strides and its extent stay 0
    given["low"], given["high"] = array["data"], array["data"] + size.value
    for _ in f.when(parameter.flag("strided")):
        _accept_strides(parameter, given, slots, refuse)
    f.ret(True)
    return f


def _number(call: BoundCall, parameter: CallParameter, given: Given, refuse: Refuse) -> Value:
    """The address of a NumPy scalar's value, or of a Python number converted to the parameter's type."""
    f = call.f
    state = call.state
    number = PyObject(given.pointer("object"))
    address = f.var(number.address("payload"))
    for _ in f.when(number["type"].ne(parameter["scalar_type"])):
        address.value = given.address("number")
        for is_float in f.branch(number["type"].eq(call["float_type"]) & parameter.flag("is_f32")):
            if is_float:
                store(address.value, state.python("PyFloat_AsDouble", number.base).to(F32))
                continue
            refuse(number["type"].ne(call["int_type"]) | ~parameter.flag("is_s32"))
            overflow = f.stack(4)
            whole = state.python("PyLong_AsLongLongAndOverflow", number.base, overflow)
            refuse(load(overflow, S32).ne(0) | whole.to(S32).to(S64).ne(whole))
            store(address.value, whole.to(S32))
    return address.value


def _accept_strides(parameter: CallParameter, given: Given, slots: View, refuse: Refuse) -> None:
    f = parameter.f
    array = PyArray(given.pointer("object"))
    last = parameter["ndim"] - 1
    shape, strides = View(array.pointer("shape"), S64), View(array.pointer("strides"), S64)
    item = f.const(1) << parameter["item_shift"]

    def span(axis: Int) -> Value:
        return abs(strides.get(axis)) * shape.get(axis)

    refuse((shape.get(last) > 1) & strides.get(last).ne(item))
    given["high"] = array["data"] + shape.get(last) * item
    for axis in f.loop(last):
        for _ in f.when(shape.get(axis) > 1):
            stride = strides.get(axis)
            slots.set(1 + axis, stride >> parameter["item_shift"])
            reach = stride * (shape.get(axis) - 1)
            given["low"] += minimum(reach, 0)
            given["high"] += maximum(reach, 0)
            for _ in f.when(parameter.flag("written")):  # of any two axes, one must step over the other
                refuse(abs(stride) < shape.get(last) * item)
                for other in f.loop(axis):
                    nested = (abs(stride) >= span(other)) | (abs(strides.get(other)) >= span(axis))
                    refuse((shape.get(other) > 1) & ~nested)


def _check_overlaps(call: BoundCall, given: Given, refuse: Refuse) -> None:
    for index in call.f.loop(call["pair_count"]):
        pair = Pair(call.pointer("pairs")).neighbour(index)
        first, second = given.neighbour(pair["first"]), given.neighbour(pair["second"])
        for _ in call.f.when((first["low"] < second["high"]) & (second["low"] < first["high"])):
            refuse(~(pair.flag("may_alias") & first["object"].eq(second["object"])))


def _collect_outputs(call: BoundCall, given: Given, block: Value, accept: Function) -> Value:
    """A new reference to the result, with the outputs that were not passed allocated. Returns null if that fails."""
    f = call.f
    state = call.state
    count = call["output_count"]
    result = f.var(null(f))

    def give_up_if_null(new: Value) -> None:
        for _ in f.when(is_null(new)):
            state.python("Py_DecRef", result.value)
            f.ret(null(f))

    for _ in f.when(count > 1):
        result.value = state.python("PyTuple_New", count)
        give_up_if_null(result.value)
    for place in f.loop(count):
        index = View(call.pointer("outputs"), S64).get(place)
        parameter = call.parameter(index)
        output = given.neighbour(index)
        for passed in f.branch(output.flag("object")):
            if passed:
                state.python("Py_IncRef", output.pointer("object"))
                continue
            output["object"] = _allocate(call, parameter, View(block, S64))
            give_up_if_null(output.pointer("object"))
            f.call(accept, call.base, parameter.base, output.base, block)
        for several in f.branch(count > 1):
            if several:
                state.python("PyTuple_SetItem", result.value, place, output.pointer("object"))
            else:
                result.value = output.pointer("object")
    return result.value


def _allocate(call: BoundCall, parameter: CallParameter, block: View) -> Value:
    f = call.f
    shape = View(f.stack(_MAX_AXES * WORD), S64)
    for axis in f.loop(parameter["ndim"]):
        size = View(parameter.pointer("shape"), S64).get(axis)
        shape.set(axis, select(size >= 0, size, block.get(maximum(~size, 0))))
    dtype = parameter.pointer("dtype")
    call.state.python("Py_IncRef", dtype)  # NumPy takes over this reference
    return f.call_pointer(call.pointer("PyArray_Empty"), POINTER, parameter["ndim"], shape.pointer, dtype, 0)


def _run(state: State, kernel: KernelEntries, block: Value, perform: Function) -> Value:
    f = state.f
    plan = PlanRecord.on_stack(f)
    status = f.var(make_plan(kernel, block, plan))
    for _ in f.when(status.value.eq(0)):
        for is_long in f.branch(plan["work"] >= KEEP_GIL_BELOW):
            if is_long:
                thread = state.python("PyEval_SaveThread")
            status.value = f.call(perform, state.base, kernel.base, block, plan.base)
            if is_long:
                state.python("PyEval_RestoreThread", thread)
    return status.value
