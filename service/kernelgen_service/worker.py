"""A build process: jobs arrive on a socket, and their results leave on it. LLVM may abort it."""

import gc
import json
import pickle
import socket
import struct
import traceback
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

from kernelgen import config
from kernelgen.building.recipe import Recipe, compiler_digest
from kernelgen.config.errors import Unsupported
from kernelgen.hardware.targets import Target
from kernelgen.schedules import Schedule
from kernelgen_client.fetching.artifact import Artifact

FRAME = struct.Struct("<BI")  # heads each of a worker's messages: its kind, and its length
_OBJECTS_A_COLLECTION = 200_000  # a build makes many objects, and little garbage before its end


class Said(IntEnum):
    """The kinds of a worker's messages."""

    READY = 0
    KERNEL = 1  # the JSON config of a kernel that the plan in progress will have
    RESULT = 2
    PROBLEM = 3  # as JSON


class BuildJob(NamedTuple):
    """It is pickled. Nothing that comes from a worker is."""

    compiler: str
    config: dict[str, Any]
    target: Target
    schedule: Schedule
    form: Any  # "artifact", "plan", or one that the compiler renders
    prefix: str


def load_compiler() -> None:
    """Imports what jobs need. The service itself never does, so it loads no LLVM."""
    import kernelgen.building.compiler
    import kernelgen.planning.plan  # noqa: F401

    compiler_digest()


def _run(job: BuildJob, on_kernel: Callable[[str], None]) -> bytes | dict[str, Any]:
    """Return the job's result, or a dict that describes its failure."""
    from kernelgen.building import compiler

    if job.compiler != compiler_digest():
        return {"type": "compiler_changed", "msg": "the compiler was upgraded under the running service; restart it"}
    try:
        recipe = Recipe(config.parse_step(job.config), job.target, job.schedule)
        if job.form == "plan":
            return json.dumps(compiler.plan(recipe, on_kernel)).encode()
        if job.form != "artifact":
            return compiler.render(recipe, job.form, job.prefix)
        return Artifact(*compiler.build(recipe)).encode()
    except Unsupported as error:
        return {"type": "unsupported", "msg": error.msg, "loc": error.loc, "places": error.places}
    except MemoryError:
        raise
    except Exception as error:
        return {"type": "build_failed", "msg": f"{type(error).__name__}: {error}", "trace": traceback.format_exc()}


def work(service: socket.socket) -> None:
    def say(kind: Said, content: bytes = b"") -> None:
        service.sendall(FRAME.pack(kind, len(content)) + content)

    load_compiler()
    gc.set_threshold(_OBJECTS_A_COLLECTION)
    gc.enable()
    say(Said.READY)
    with service.makefile("rb") as jobs:
        while jobs.peek(1):
            result = _run(pickle.load(jobs), lambda text: say(Said.KERNEL, text.encode()))
            if isinstance(result, bytes):
                say(Said.RESULT, result)
            else:
                say(Said.PROBLEM, json.dumps(result).encode())
