"""How a model's build is going: a bar on a terminal, and elsewhere a few lines in the log."""

import logging
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress

from kernelgen_client.errors import KernelgenError
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.fetching.protocol import Answer, Request, name_of
from kernelgen_client.fetching.transport import Transport

# Times are in seconds.
BAR_AFTER = 1.0
BETWEEN_BARS = 0.2
FIRST_PAUSE = 2.0  # between lines. It doubles, up to the longest
LONGEST_PAUSE = 30.0

# The lines are warnings, since Python shows no others by default.
_logger = logging.getLogger("kernelgen")
_thread = threading.local()  # `waited` is set if its last answer was announced, and only asked for some values


def fetch_with_progress(service: Transport, request: Request) -> Answer:
    if not (isinstance(request.config, Mapping) and request.config.get("op") == "graph"):
        return service.fetch(request)
    watch = _BuildWatch(service, request)
    watcher = threading.Thread(target=watch.show_bar if _is_terminal() else watch.log, daemon=True)
    watcher.start()
    try:
        answer = service.fetch(request)
    finally:
        watch.finished.set()
        watcher.join()
    watch.log_end(answer)
    return answer


def _is_terminal() -> bool:
    with suppress(AttributeError, ValueError):  # there is no such stream, or it is closed
        return sys.stderr.isatty()
    return False


class _BuildWatch:
    def __init__(self, service: Transport, request: Request) -> None:
        self.finished = threading.Event()
        self._service = service
        self._request = request
        self._digest = ""
        waited: float = vars(_thread).pop("waited", 0.0)
        self._began = time.monotonic() - waited
        self._is_announced = bool(waited)
        name = name_of(request.config)
        self._model = f"{name!r} for {request.target}" if name else f"a model for {request.target}"

    def show_bar(self) -> None:
        if self.finished.wait(BAR_AFTER):
            return
        from tqdm import tqdm

        with tqdm(desc="building the model", unit="kernel", leave=False) as bar:
            while not self.finished.wait(BETWEEN_BARS):
                done, total = self._kernels() or (0, 0)
                bar.total = total or bar.total
                bar.update(max(done - bar.n, 0))

    def log(self) -> None:
        if self.finished.wait(self._service.SECONDS_A_HIT):
            return
        if not self._is_announced:
            self._is_announced = True
            _logger.warning("kernelgen: building %s with %s; the cache will keep it", self._model, self._service.origin)
        pause = FIRST_PAUSE
        while not self.finished.wait(pause):
            pause = min(2 * pause, LONGEST_PAUSE)
            match self._kernels():
                case None:
                    state = "the service has not answered"
                case _, 0:
                    state = "planning"
                case done, total:
                    state = f"{done} of {total} kernels"
            if not self.finished.is_set():
                _logger.warning("kernelgen: building %s, %.0f s so far: %s", self._model, self._seconds(), state)

    def log_end(self, answer: Answer) -> None:
        if not self._is_announced:
            return
        if Artifact.lacks_image(answer.artifact):
            _thread.waited = self._seconds()
        else:
            _logger.warning("kernelgen: built %s in %.1f s", self._model, self._seconds())

    def _seconds(self) -> float:
        return time.monotonic() - self._began

    def _kernels(self) -> tuple[int, int] | None:
        """How many are done, and how many there are."""
        with suppress(KernelgenError, ValueError, KeyError, TypeError):  # the request itself reports any failure
            self._digest = self._digest or self._request.digest()
            progress = self._service.send("GET", f"/v1/progress/{self._digest}", patient=False).json()
            return int(progress["done"]), int(progress["total"])
        return None
