"""A user's program, which runs stored kernels offline: `caller.py JOB RESULTS`, both pickles.

It uses only documented names, and takes its service, key, cache and bundle from the environment.
"""

import ctypes
import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kernelgen_client


def outputs_of_every_way_to_call(kernel, arguments):
    roles = {argument["name"]: argument["role"] for argument in kernel.manifest["arguments"]}
    written = [name for name, role in roles.items() if role in ("output", "inout")]
    layer = kernel.bind(**{name: value for name, value in arguments.items() if roles[name] == "const"})
    others = {name: value for name, value in arguments.items() if roles[name] != "const"}

    def call(function, given):
        result = function(**{name: value.copy() for name, value in given.items()})
        return dict(zip(written, result if isinstance(result, tuple) else [result], strict=True))

    outputs = [call(kernel, arguments)]  # unbound const arguments take the path through Python
    with ThreadPoolExecutor(2) as callers:
        outputs += callers.map(call, [layer] * 4, [others] * 4)
    return [*outputs, call(layer.on_openmp(ctypes.CDLL("libgomp.so.1")), others)]


def main(job):
    client = kernelgen_client.Client(offline=True)
    kernels = [client.kernel(config, job["target"]) for config, _ in job["calls"]]
    before = len(os.listdir("/proc/self/task"))
    kernels[0](**{name: value.copy() for name, value in job["calls"][0][1].items()})
    results = {"workers": len(os.listdir("/proc/self/task")) - before}
    results["keys"] = [kernel.key for kernel in kernels]
    results["outputs"] = [outputs_of_every_way_to_call(k, a) for k, (_, a) in zip(kernels, job["calls"], strict=True)]
    return results


if __name__ == "__main__":
    Path(sys.argv[2]).write_bytes(pickle.dumps(main(pickle.loads(Path(sys.argv[1]).read_bytes()))))
