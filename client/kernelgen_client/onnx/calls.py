"""Calls that can be terminated, and calls that run on another thread."""

import os
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from kernelgen_client.errors import ArgumentTypeError, TerminatedError
from kernelgen_client.loading.runtime import get_num_threads
from kernelgen_client.models.frames import at_pause

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

Result = TypeVar("Result")
Callback = Callable[[list[Any], Any, str], object]  # it gets the outputs, the caller's data, and an error or ""


def unless_terminated(call: Callable[[], Result], run_options: Any) -> Result:
    """Makes the call, and reads `terminate` before it and at each of its pauses."""
    if not hasattr(run_options, "terminate"):
        raise ArgumentTypeError(f"run_options: expected a RunOptions, got a {type(run_options).__name__}")

    def check() -> None:
        if run_options.terminate:
            raise TerminatedError("the call was ended, since its terminate flag is set")

    check()
    token = at_pause.set(check)
    try:
        return call()
    finally:
        at_pause.reset(token)


@cache
def _executor(process: int) -> "ThreadPoolExecutor":
    """A forked child has none of its parent's threads, so each process has its own."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(max(get_num_threads(), 2), "kernelgen-call")


def start_call(call: Callable[[], list[Any]], callback: Callback, user_data: Any) -> None:
    """Makes the call on another thread, which then calls back. The process waits for that before it exits."""

    def work() -> None:
        try:
            outputs, failure = call(), ""
        except Exception as error:
            outputs, failure = [], str(error) or repr(error)
        try:
            callback(outputs, user_data, failure)
        except Exception:
            import logging

            logging.getLogger("kernelgen").exception("the callback of run_async raised an error")

    _executor(os.getpid()).submit(work)
