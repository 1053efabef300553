"""A frame: the registers and the workspace of one call at a time, and the walker that runs on them."""

import ctypes
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from kernelgen_client import system
from kernelgen_client.calling.arguments import Array, address_of
from kernelgen_client.contract.frames import FAILURES, Described, WalkStatus, check_message
from kernelgen_client.errors import ArgumentError
from kernelgen_client.loading.memory import Code, aligned_buffer
from kernelgen_client.models.repeating import Bind

_Walk = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)
_WalkTogether = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64)
_PAUSES = (WalkStatus.PAUSED, WalkStatus.WANTS_WEIGHT)
# The nanoseconds between a long call's pauses, in which Python handles signals and the caller may end the call.
_LEAST_PATIENCE, _MOST_PATIENCE = 20_000_000, 500_000_000
_WORK_PER_PAUSE = 200  # a pause waits for the GIL, so they become rarer until the call works so many times as long

at_pause: ContextVar[Callable[[], None] | None] = ContextVar("at_pause", default=None)  # it raises to end the call


class RankDiffers(ArgumentError):
    """A condition that decides a rank has another outcome than the program was built for."""

    case: tuple[str, bool]  # the condition's name, and that outcome


class Frame:
    def __init__(self, manifest: Mapping[str, Any], code: Code, registers: Mapping[str, int]) -> None:
        """`registers` has the values of those that the caller sets, by their names."""
        self._manifest = manifest
        self._model = manifest["model"]
        self._code = code
        self._walk = _Walk(code.address + manifest["entries"]["walk"])
        self.registers = np.zeros(self._model["registers"], np.int64)
        self.address = address_of(self.registers)
        self.words = self.registers.data  # the same, for quicker access to single ones
        self.host = {name: register for register, name in enumerate(self._model["host"])}
        for name, value in {**registers, "frame": self.address, "image": code.address}.items():
            self.words[self.host[name]] = value
        if "patience" in self.host:  # a stored model may lack it, and then pauses only in a loop
            self.words[self.host["patience"]] = _LEAST_PATIENCE
        self.shapes: Sequence[tuple[int, ...]] | None = None  # of the inputs, for which the sizes have been worked out
        self.bind: Bind | None = None  # once a call has been repeated
        self._workspace: Array | None = None
        weakref.finalize(self, _free, self.words, self._model["growing"]).atexit = False
        self.walk("start")

    def walk(self, section: str, on_pause: Callable[[int], None] | None = None) -> None:
        """Runs a section to its end. `on_pause` gets each status with which the walker asks to be called again."""
        self._go_to(section)
        try:
            while status := self._walk(self.address):
                if status not in _PAUSES:
                    raise self._error(status)
                if on_pause:
                    on_pause(status)
                if status == WalkStatus.PAUSED:
                    self._pause()
        except BaseException:
            self.shapes = None  # the registers may hold the sizes of a slice
            raise

    def _go_to(self, section: str) -> None:
        self.words[self.host["fault"]] = 0
        self.words[self.host["next"]] = self._model["sections"][section]

    def run_with(self, frames: Sequence["Frame"], labels: Sequence[str]) -> None:
        """Runs the calls of these frames, of which it is the first. An error begins with its frame's label.

        They share each product with constant weights if the model has code for that, and otherwise run in turn.
        """
        for frame in frames:
            frame._go_to("run")
        entry = self._manifest["entries"].get("walk_together")
        if entry is None or len(frames) == 1:
            for frame, label in zip(frames, labels, strict=True):
                while status := frame._walk(frame.address):
                    frame._pause_or_raise(status, label)
            return
        walk = _WalkTogether(self._code.address + entry)
        addresses = np.array([frame.address for frame in frames], np.int64)
        while status := walk(address_of(addresses), len(frames)):
            number = self.words[self.host["address"]]
            frames[number]._pause_or_raise(status, labels[number])

    def _pause_or_raise(self, status: int, label: str) -> None:
        if status != WalkStatus.PAUSED:
            error = self._error(status)
            error.args = (f"{label}{error}",)
            raise error
        self._pause()

    def _pause(self) -> None:
        if check := at_pause.get():
            check()
        if "patience" in self.host and self.words[self.host["detail"]] < 0:
            lost = time.monotonic_ns() - self.words[self.host["paused_at"]]
            self.words[self.host["patience"]] = min(max(_WORK_PER_PAUSE * lost, _LEAST_PATIENCE), _MOST_PATIENCE)

    def reserve(self, size: int) -> None:
        """Makes the workspace at least that large."""
        if self._workspace is None or self._workspace.size < size:
            self._workspace = None  # before the next one is made
            self._workspace = aligned_buffer(size)
            self.words[self.host["workspace"]] = address_of(self._workspace)

    def shape(self, tensor: Described) -> tuple[int, ...]:
        return tuple(size if isinstance(size, int) else self.words[size["register"]] for size in tensor["shape"])

    def _error(self, status: int) -> Exception:
        if status == WalkStatus.NO_MEMORY:
            return MemoryError(FAILURES[status])
        if status < 0:
            return ArgumentError(FAILURES[status])
        check = self._model["checks"][status - 1]
        parts = check_message(self._manifest, check)
        message = "".join(part if isinstance(part, str) else str(self.words[part]) for part in parts)
        if "other_case" not in check:
            return ArgumentError(message)
        error = RankDiffers(message)
        error.case = tuple(check["other_case"])
        return error


def _free(words: memoryview, registers: Sequence[int]) -> None:
    for register in registers:
        system.free(words[register])
