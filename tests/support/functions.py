"""Runs a function that a test writes in the vector language, on any machine, with its arrays between guard pages.

def double(f, x, y):
    y.store(x.load(4) * 2)

assert execute(double, "neon", x=np.float32([1, 2, 3, 4]), y=blank(4, "f4"))["y"].tolist() == [2, 4, 6, 8]
"""

import numpy as np

from kernelgen.backend import emit
from kernelgen.backend.link import link
from kernelgen.building.compiler import Built
from kernelgen.hardware.dtypes import DTYPES, POINTER, S32, S64
from kernelgen.hardware.targets import TARGETS
from kernelgen.lang import Module, View
from kernelgen.reference import NUMPY_TYPES
from support import driver
from support.guard import fence
from support.machines import BEST, machine

_BY_NUMPY_TYPE = {np.dtype(numpy): DTYPES[name] for name, numpy in NUMPY_TYPES.items()}
_BY_NUMPY_TYPE |= {
    np.dtype(f"{kind}{size}"): DTYPES[f"{letter}{8 * size}"] for kind, letter in ("is", "uu") for size in (1, 2, 4, 8)
}


def unbuilt(*parameters, target=BEST):
    """A function with parameters of these types, for tests of what happens while code is written."""
    return Module(TARGETS[target]).function("f", parameters)


def _source(body, target, arrays):
    """`body` as the `call` of a kernel whose other entries do nothing, which is what the driver can run."""
    module = Module(target)
    for name in ("supported", "packed_size", "pack", "tasks", "run"):
        module.function(name, [], S64, export=True).ret(1)
    f = module.function("plan", [POINTER, POINTER], S32, export=True)
    View(f.args[1], S64).store(f.const(0, S64, 4))
    f.ret(0)
    f = module.function("call", [POINTER], export=True)
    views = {
        name: View(
            View(f.args[0], POINTER).get(slot), _BY_NUMPY_TYPE[x.dtype], tuple(s // x.itemsize for s in x.strides)
        )
        for slot, (name, x) in enumerate(arrays.items())
    }
    body(f, **views)
    return module.text()


def compiled(body, on=BEST, **arrays):
    """Builds `body(f, **views)` for arrays like these. The result runs it on such arrays, and returns them."""
    where = machine(on)
    image, entries = link(emit.to_object(_source(body, where.target, arrays), where.target))
    arguments = [{"name": name, "slot": slot, "list": False, "strided": False} for slot, name in enumerate(arrays)]
    manifest = {"arch": where.target.arch, "entries": entries, "arguments": arguments, "sizes": {}}
    built = Built(manifest | {"packed_slot": len(arrays), "slots": len(arrays) + 1}, image)

    def call(*, at_end=True, **values):
        fenced = {name: fence(x, at_end=at_end, writable=True, slack=where.slack) for name, x in values.items()}
        driver.call(where.launcher or (), built, fenced, {}, task_by_task=False)
        assert not [name for name, x in fenced.items() if x.spilled()], "bytes outside an array were written"
        return {name: x.array.copy() for name, x in fenced.items()}

    return call


def execute(body, on=BEST, **arrays):
    return compiled(body, on, **arrays)(**arrays)


def assembly(body, target, **arrays):
    return emit.to_assembly(_source(body, TARGETS[target], arrays), TARGETS[target])
