"""Builds kernels in this process, runs them between guard pages and holds them to the reference.

    check({"op": "matmul", "m": None, "n": 33, "k": 17}, "neon", m=7)

`on` names a machine; see machines.py.
"""

import contextlib
import functools
from dataclasses import asdict

import numpy as np

from kernelgen import reference
from kernelgen.building import compiler
from kernelgen.building.recipe import Recipe
from kernelgen.config import parse
from kernelgen.hardware.targets import TARGETS
from kernelgen_client import host, kernel
from kernelgen_client.loading import runtime
from support import driver
from support.guard import blank, fence
from support.machines import BEST, machine

build = functools.lru_cache(maxsize=64)(compiler.build)


def recipe(config, on=BEST, schedule=None):
    return Recipe.of(parse(config), machine(on).target, schedule)


def schedules(config, on=BEST):
    """Every candidate schedule, as JSON."""
    return [asdict(candidate.schedule) for candidate in Recipe.candidates(parse(config), machine(on).target)]


def assembly(config, target):
    return compiler.render(Recipe.of(parse(config), target), "asm").decode()


def _fetch_runtime():
    built = build(Recipe.of(parse(runtime.CONFIG), host.base_target()))
    return built.manifest, built.image


def load(config, on=BEST, schedule=None):
    """The client's Kernel, for a machine that runs in this process."""
    built, base = build(recipe(config, on, schedule)), machine(on).base
    manifest = built.manifest | {"target": base, "features": list(TARGETS[base].features)}
    return kernel.load(manifest, built.image, _fetch_runtime)


@contextlib.contextmanager
def threads(count):
    before = runtime.get_num_threads()
    runtime.set_num_threads(count)
    try:
        yield
    finally:
        runtime.set_num_threads(before)


def _sizes(signature, arguments):
    sizes = {}
    for argument in signature.arguments:
        if argument.name in arguments:
            value = arguments[argument.name]
            shape = (len(value),) if argument.list else np.shape(value)
            sizes |= {size: n for size, n in zip(argument.shape, shape, strict=False) if isinstance(size, str)}
    return signature.with_derived(sizes)


def run(config, on, arguments, *, schedule=None, split=False):
    """The outputs of one call, by name; `arguments` stay as they are.

    Normally this is a plain call on one thread, and arrays end at a guard page. With `split` they start at one, and
    the call is a bound one on three threads or, in the driver, made a task at a time.
    """
    where, signature = machine(on), parse(config).signature()
    sizes, fenced = _sizes(signature, arguments), {}
    for argument in signature.arguments:
        dtype, writable = reference.NUMPY_TYPES[argument.dtype], argument.role in ("output", "inout")
        place = functools.partial(fence, at_end=not split, strided=argument.strided, slack=where.slack)
        if argument.list:
            fenced[argument.name] = [place(item) for item in arguments[argument.name]]
        elif argument.role == "output":
            fenced[argument.name] = place(blank([sizes.get(n, n) for n in argument.shape], dtype), writable=True)
        else:
            fenced[argument.name] = place(np.asarray(arguments[argument.name], dtype), writable=writable)

    if where.launcher is None:
        _call(load(config, on, schedule), signature, fenced, split)
    else:
        driver.call(where.launcher, build(recipe(config, on, schedule)), fenced, sizes, task_by_task=split)

    outputs = {a.name: fenced[a.name] for a in signature.arguments if a.role in ("output", "inout")}
    for name, output in outputs.items():
        assert not output.spilled(), f"bytes outside {name} were written"
    return {name: output.array.copy() for name, output in outputs.items()}


def _call(loaded, signature, fenced, split):
    arrays = {name: [item.array for item in x] if isinstance(x, list) else x.array for name, x in fenced.items()}
    with threads(3 if split else 1):
        if split:
            loaded = loaded.bind(**{a.name: arrays.pop(a.name) for a in signature.arguments if a.role == "const"})
        loaded(**arrays)


def bits(array):
    """The bit patterns, with all NaNs made alike."""
    return np.where(array.astype(np.float32) != array.astype(np.float32), -1, array.view(f"i{array.itemsize}"))


def check(config, on=BEST, *, arguments=None, schedule=None, seed=0, **sizes):
    """Run both ways, on `arguments` or on random ones with these runtime sizes. Returns the outputs."""
    parsed = parse(config)
    arguments = reference.example(parsed, seed, **sizes) if arguments is None else arguments
    try:
        plain = run(config, on, arguments, schedule=schedule)
        fault = reference.mismatch(parsed, arguments, plain)
        assert fault is None, fault
        split = run(config, on, arguments, schedule=schedule, split=True)
        for name in plain:
            assert np.array_equal(bits(plain[name]), bits(split[name])), f"{name} has other bits when the call is split"
    except Exception as error:
        options = "".join(
            f", {name}={value!r}" for name, value in {"schedule": schedule, "seed": seed, **sizes}.items()
        )
        error.add_note(f"check({parsed.canonical()}, {on!r}{options})")
        raise
    return plain
