"""A progress bar on a terminal, while the service builds a model."""

import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from kernelgen_client.errors import KernelgenError
from kernelgen_client.fetching.protocol import Request
from kernelgen_client.fetching.transport import Transport

FIRST_LOOK = 1.0  # seconds
BETWEEN_LOOKS = 0.2


@contextmanager
def progress_bar(service: Transport, request: Request) -> Iterator[None]:
    is_model = isinstance(request.config, Mapping) and request.config.get("op") == "graph"
    if not (is_model and sys.stderr and sys.stderr.isatty()):
        yield
        return
    finished = threading.Event()
    watcher = threading.Thread(target=_watch, args=(service, request.digest(), finished), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        finished.set()
        watcher.join()


def _watch(service: Transport, digest: str, finished: threading.Event) -> None:
    if finished.wait(FIRST_LOOK):
        return
    from tqdm import tqdm

    with tqdm(desc="building the model", unit="kernel", leave=False) as bar:
        while not finished.wait(BETWEEN_LOOKS):
            with suppress(KernelgenError, ValueError, KeyError):  # the request itself reports any failure
                progress = service.send("GET", f"/v1/progress/{digest}", patient=False).json()
                bar.total = progress["total"] or bar.total
                bar.update(max(progress["done"] - bar.n, 0))
