"""Check a result, then time it in turns with others: a kernel with the same computation in NumPy, in float32, and a
model at each level of precision with ONNX Runtime and OpenVINO, where they are installed."""

import json
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from kernelgen import reference
from kernelgen.config import Config, Eltwise, Matmul
from kernelgen_client import get_num_threads
from kernelgen_client.kgm.layout import is_compiled
from kernelgen_client.timing import in_turns

from .inputs import (
    MODEL_HELP,
    UsageError,
    add_arithmetic_options,
    add_running_options,
    client_of,
    describe,
    is_model,
    pair,
    parse_config,
    read_source,
    refuse_model_flags,
    seconds,
)


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("config", help=f"a .kgm file followed by its ONNX file, {MODEL_HELP}")
    parser.add_argument(
        "inputs", type=_file_or_pair, nargs="*", metavar="NAME=FILE", help="a model's input; the others are made up"
    )
    parser.add_argument("--seconds", type=seconds, default=1.0, help="to time for (default: 1)")
    parser.add_argument("--json", action="store_true", help="for scripts")
    group = parser.add_argument_group("for a model", "Every level is timed, unless these options name one.")
    add_arithmetic_options(group, "of the result in f32 (default: 0.001). With --samples, a mix is chosen for it too")
    add_running_options(parser, sizes=True)


def _file_or_pair(text: str) -> str | tuple[str, str]:
    return text if os.path.isfile(text) or text.lower().endswith((".onnx", ".kgm")) else pair(text)


def main(options: Namespace) -> None:
    files = [options.config, *(x for x in options.inputs if isinstance(x, str))]
    options.inputs = [x for x in options.inputs if not isinstance(x, str)]
    compiled = [Path(file) for file in files if is_compiled(file)]
    others = [file for file in files if not is_compiled(file)]
    if not others:
        raise UsageError(f"{files[0]} is compiled already: name its ONNX file after it, for the other runtimes")
    if len(others) > 1 or len(compiled) > 1:
        raise UsageError(f"{files[-1]!r} is not NAME=VALUE, and only a .kgm file goes with a model")
    source = read_source(others[0])
    if is_model(source):
        from .bench_model import bench  # loads the onnx package

        bench(source, compiled[0] if compiled else None, options)
    elif options.inputs or compiled:
        raise UsageError("a kernel is timed on random data; NAME=FILE and a .kgm file are for a model")
    else:
        options.tolerance = None  # a kernel's result has bounds of its own
        refuse_model_flags(options)
        _bench_kernel(source, options)


def _bench_kernel(value: Any, options: Namespace) -> None:
    config = parse_config(value)
    sizes = dict(options.size)
    for name in config.free_sizes:
        if name not in sizes:
            raise UsageError(f"{name} is a runtime size: give it a value, as in --size {name}=16")
    kernel = client_of(options).kernel(value, options.target)
    try:
        arguments = reference.example(config, **sizes)
    except ValueError as error:
        raise UsageError(error) from None

    written = [argument.name for argument in config.signature().arguments if argument.role in ("output", "inout")]
    result = kernel(**arguments | {name: arguments[name].copy() for name in written if name in arguments})
    outputs = dict(zip(written, result if isinstance(result, tuple) else [result], strict=True))
    if fault := reference.mismatch(config, arguments, outputs):
        raise UsageError(f"the result is wrong: {fault}")

    threads = get_num_threads()
    blas = _blas(config, arguments, outputs["dst"])
    with threadpool_limits(threads):
        calls: dict[str, Callable[[], object]] = {
            "kernelgen": kernel.bind(**arguments | outputs),
            "NumPy": blas or partial(reference.evaluate, config, arguments, np.float32),
        }
        times = in_turns(calls, rounds=5, seconds=options.seconds, settle=threads > 1)
    ours, numpy = times.values()
    if options.json:
        figures = {"key": kernel.key, "target": kernel.target, "threads": threads}
        print(json.dumps(figures | {"seconds": ours, "numpy_seconds": numpy, "blas": blas is not None}))
        return
    print(f"{describe(config.canonical() | sizes)} on {kernel.target}, {threads} thread(s): the result is correct")
    products = outputs["dst"].size * (config.k or sizes.get("k", 0)) if isinstance(config, Matmul) else 0
    for name, took in times.items():
        rate = f"{2e-9 * products / took:10.1f} GFLOP/s" if products else ""
        print(f"{name:10}{took * 1e6:12.2f} us{rate}")
    caveat = "" if blas else "  over the NumPy reference, which is written for clarity and not for speed"
    print(f"{'speedup':10}{numpy / ours:12.2f} x{caveat}")


def _blas(config: Config, arguments: dict[str, Any], dst: Any) -> Callable[[], object] | None:
    """Return fast NumPy code for an f32 product with at most a bias and a ReLU: the BLAS, then work in place."""
    if not isinstance(config, Matmul) or arguments.keys() - {"src", "weights", "bias"}:
        return None
    arrays = ((arguments["src"], config.src), (arguments["weights"], config.weights), (dst.copy(), config.dst))
    types = {config.bias or "f32", *(operand.dtype for _, operand in arrays)}
    if types != {"f32"} or config.post_ops not in ((), (Eltwise(op="relu"),)):
        return None
    src, weights, out = (array.swapaxes(-1, -2) if operand.transposed else array for array, operand in arrays)
    bias = arguments.get("bias")
    relu = bool(config.post_ops)

    def call() -> object:
        np.matmul(src, weights, out=out)
        if bias is not None:
            np.add(out, bias, out=out)
        return np.maximum(out, 0, out=out) if relu else out

    return call
