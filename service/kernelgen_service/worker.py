"""A build process: jobs arrive on standard input and results leave on standard output. LLVM may abort it."""

import contextlib
import ctypes
import json
import os
import resource
import signal
import struct
import sys
import traceback
from typing import Any

FRAME = struct.Struct("<?I")  # whether the job succeeded, and the length of its result or of its problem's JSON
_PR_SET_PDEATHSIG = 1


def _run(job: dict[str, Any]) -> bytes | dict[str, Any]:
    """Return the job's result, or a dict that describes its failure."""
    # Imported late, so that the service can import FRAME without loading LLVM.
    from kernelgen import config
    from kernelgen.building import compiler
    from kernelgen.building.recipe import Recipe, compiler_digest
    from kernelgen.config.errors import Unsupported
    from kernelgen_client.fetching.artifact import Artifact

    if job["compiler"] != compiler_digest():
        return {"type": "compiler_changed", "msg": "the compiler was upgraded under the running service; restart it"}
    try:
        recipe = Recipe.of(config.parse_step(job["config"]), job["target"], job["schedule"])
        if job["form"] == "plan":
            return json.dumps(compiler.plan(recipe)).encode()
        if job["form"] != "artifact":
            return compiler.render(recipe, job["form"], job["prefix"])
        return Artifact(*compiler.build(recipe)).encode()
    except Unsupported as error:
        return {"type": "unsupported", "msg": error.msg, "loc": error.loc}
    except MemoryError:
        raise
    except Exception as error:
        return {"type": "build_failed", "msg": f"{type(error).__name__}: {error}", "trace": traceback.format_exc()}


def main(memory: int) -> None:
    if sys.platform == "linux":  # leave with the service, even from the middle of a build
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # the inherited limit is lower already
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    import kernelgen.building.compiler  # noqa: F401  (loaded while no job waits)
    from kernelgen.building.recipe import compiler_digest

    compiler_digest()
    os.nice(5)  # hits are served first
    for line in sys.stdin.buffer:
        result = _run(json.loads(line)) if line.strip() else b""  # an empty line asks whether it has started
        payload = result if isinstance(result, bytes) else json.dumps(result).encode()
        results.write(FRAME.pack(isinstance(result, bytes), len(payload)) + payload)
        results.flush()


if __name__ == "__main__":
    main(int(sys.argv[1]))
