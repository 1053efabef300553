"""Show or clear the caches under the cache folder. Tuning records are no cache, and are never cleared."""

import contextlib
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.fetching.cache import AnswerCache
from kernelgen_client.fetching.files import default_cache_dir
from kernelgen_client.onnx.switching.refusals import forget_refusals

from ..disk import DiskTier
from ..store import SEAL_BYTES, is_kernel
from .inputs import describe


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["info", "list", "clear"], default="info")
    parser.add_argument("--cache-dir", metavar="DIR", help=f"default: {default_cache_dir()}".replace("%", "%%"))


def main(options: Namespace) -> None:
    root = Path(os.path.expanduser(options.cache_dir or default_cache_dir())).absolute()
    client = AnswerCache(str(root))
    stores = {name: DiskTier(root / name) for name in ("embedded", "service") if (root / name / "cache.db").exists()}
    if options.action == "list":
        for place, m in _manifests(client, stores):
            print(f"{place:9}{m['key'][:12]}  {m['target']:12}{m['code_size']:8} B  {describe(m['config'])}")
        return
    if options.action == "clear":
        client.trim(0)
        forget_refusals(str(root))
        for store in stores.values():
            store.clear()
    print(root)
    entries = client.entries()
    print(f"{'client':9}{len(entries):7} kernels {sum(size for _, size in entries) / 1e6:9.2f} MB")
    for name, store in stores.items():
        print(f"{name:9}{sum(map(is_kernel, store.names())):7} kernels {store.size() / 1e6:9.2f} MB")
        store.close()
    print(f"{'tuning':9}{len(list(root.glob('tuning/*.json'))):7} records")


def _manifests(client: AnswerCache, stores: dict[str, DiskTier]) -> Iterator[tuple[str, dict[str, Any]]]:
    yield from (("client", manifest) for _, manifest in client.manifests())
    for place, store in stores.items():
        for key in filter(is_kernel, store.names()):
            with contextlib.suppress(ValueError):  # a damaged entry is replaced when it is next wanted
                yield place, Artifact.decode((store.peek(key) or b"")[SEAL_BYTES:]).manifest
