"""A session's profile, in ONNX Runtime's format: Chrome's trace events, with times in microseconds."""

import json
import os
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from kernelgen_client.calling.arguments import Array
from kernelgen_client.errors import ConfigError
from kernelgen_client.models.dialogue import Feeds
from kernelgen_client.models.program import Timing
from kernelgen_client.models.variants import Variants
from kernelgen_client.onnx.options import PROVIDER

MOST_EVENTS = 1_000_000  # later calls are not recorded, as in ONNX Runtime
Event = dict[str, Any]


class Profile:
    """Its file is written by `end`, or else when the session is dropped or the process exits."""

    def __init__(self, prefix: str) -> None:
        self.start_time_ns = time.time_ns()
        self._origin = time.perf_counter()
        self._prefix = prefix
        self._events: list[Event] = []

    def begin_calls(self) -> None:
        """Records the opening of the session, and makes the file."""
        self._add("Session", "session_initialization", self._origin, time.perf_counter() - self._origin, {})
        path = _new_file(self._prefix)
        self._write = weakref.finalize(self, _write, path, os.path.abspath(path), self._events, os.getpid())

    def end(self) -> str:
        """Returns the file's path, or "" if the profile has ended before."""
        return self._write() or ""

    def run(self, variants: Variants, feeds: Feeds, unwanted: int = 0) -> list[Array]:
        if not self._write.alive or len(self._events) >= MOST_EVENTS:
            return variants.run(feeds, unwanted=unwanted)
        start = time.perf_counter()
        timings: list[Timing] = []
        program, outputs = variants.run_timed(feeds, timings, unwanted)
        end = time.perf_counter()
        steps_start = end - sum(timing.seconds for timing in timings)
        self._add_steps(program.manifest, timings, steps_start)
        self._add("Session", "SequentialExecutor::Execute", steps_start, end - steps_start, {})
        self._add("Session", "model_run", start, end - start, {})
        return outputs

    def _add_steps(self, manifest: Mapping[str, Any], timings: Sequence[Timing], start: float) -> None:
        """Adds one event for each step that ran, with all of its turns. They lie end to end."""
        for step, timing in zip(manifest["model"]["steps"], timings, strict=True):
            if not timing.turns:
                continue
            nodes = {index: manifest["config"]["nodes"][index] for index in step["nodes"] if index >= 0}
            names = [node.get("name") or f"{node['op']}_{index}" for index, node in nodes.items()]
            details = {
                "op_name": "+".join(dict.fromkeys(node["op"] for node in nodes.values())) or step["kind"],
                "node_index": str(min(nodes, default=-1)),
                "provider": PROVIDER,
                "nodes": names,
                "kernel": step["kind"],
                "turns": timing.turns,
                "flops": timing.flops,
                "bytes": timing.bytes,
            }
            self._add("Node", f"{names[0] if names else step['kind']}_kernel_time", start, timing.seconds, details)
            start += timing.seconds

    def _add(self, category: str, name: str, start: float, seconds: float, details: Event) -> None:
        first = round(1e6 * (start - self._origin))
        last = round(1e6 * (start + seconds - self._origin))
        place = {"cat": category, "pid": os.getpid(), "tid": threading.get_native_id()}
        self._events.append(place | {"dur": last - first, "ts": first, "ph": "X", "name": name, "args": details})


def _new_file(prefix: str) -> str:
    """Makes an empty file, named by the time as in ONNX Runtime. Two sessions never get the same one."""
    while True:
        path = f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}"[:-3] + ".json"
        try:
            with open(path, "x"):
                return path
        except FileExistsError:
            time.sleep(0.001)
        except OSError as error:
            raise ConfigError(f"profile_file_prefix: cannot write {path}: {error.strerror}") from None


def _write(path: str, absolute_path: str, events: list[Event], process: int) -> str:
    """A forked child writes a file of its own."""
    if os.getpid() != process:
        path = absolute_path = f"{absolute_path.removesuffix('.json')}_{os.getpid()}.json"
    with open(absolute_path, "w", encoding="ascii") as file:
        file.write("[\n" + ",\n".join(map(json.dumps, events)) + "\n]\n")
    events.clear()
    return path
