"""Build the Dockerfile, run the image on loopback, and fetch and run a signed kernel from it.

It uses buildah, which needs root but no engine. Without --base it needs no registry either: debootstrap makes the base.
"""

import argparse
import contextlib
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from kernelgen_client import Client

ROOT = Path(__file__).resolve().parents[1]
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


class Buildah:
    """With a storage folder of its own, so that nothing is left behind."""

    def __init__(self, folder: Path) -> None:
        self.command = [
            "buildah",
            f"--root={folder / 'storage'}",
            f"--runroot={folder / 'run'}",
            "--storage-driver=vfs",
        ]

    def __call__(self, *arguments: object) -> str:
        return subprocess.check_output([*self.command, *map(str, arguments)], text=True).strip()


def make_base(buildah: Buildah, rootfs: Path) -> str:
    """Debian with Python, which reaches the package index as this host does."""
    if not (rootfs / "usr/bin/python3").exists():
        packages = "--include=python3,python3-venv,ca-certificates"
        subprocess.run(["debootstrap", "--variant=minbase", packages, "bookworm", rootfs], check=True)
    container = buildah("from", "scratch")
    buildah("add", "--quiet", container, rootfs, "/")
    buildah("copy", "--quiet", container, CERTIFICATES, CERTIFICATES)
    settings = {"PATH": "/usr/local/bin:/usr/bin:/bin", "PIP_CERT": CERTIFICATES}
    settings |= {name: os.environ[name] for name in ("PIP_INDEX_URL",) if name in os.environ}
    buildah("config", *(f"--env={name}={value}" for name, value in settings.items()), container)
    buildah("commit", "--quiet", "--rm", container, "localhost/base")
    return "localhost/base"


@contextlib.contextmanager
def running(command: list[str]) -> Iterator[dict[str, str]]:
    """The service's first line of log."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, process_group=0) as run:
        try:
            line = run.stderr.readline()
            if '"listening"' not in line:
                raise SystemExit(f"the container did not start: {line}{run.stderr.read()}")
            yield json.loads(line)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGTERM)
            run.communicate(timeout=60)


def check(buildah: Buildah, folder: Path) -> None:
    image = json.loads(buildah("inspect", "--type=image", "localhost/kernelgen"))["Docker"]["config"]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    token = secrets.token_hex()
    options = ["--isolation=chroot", f"--env=KERNELGEN_PORT={port}"]
    for volume in image["Volumes"]:
        source = folder / Path(volume).name
        source.mkdir(0o700)
        os.chown(source, *map(int, image["User"].split(":")))
        options.append(f"--volume={source}:{volume}")
    container = buildah("from", "--pull-never", "localhost/kernelgen")
    if buildah("run", *options, container, "id", "-u") == "0":
        raise SystemExit("the image runs as root")

    local = ["--env=KERNELGEN_HOST=127.0.0.1", f"--env=KERNELGEN_TOKENS={token}"]
    command = [*buildah.command, "run", *options, *local, container, *image["Entrypoint"], *image["Cmd"]]
    config = {"op": "matmul", "m": None, "n": 48, "k": 32}
    with running(command) as service:
        client = Client(service["url"], cache_dir=folder / "client", public_key=service["public_key"], token=token)
        src, weights = (np.random.default_rng(0).integers(-8, 8, shape).astype("f4") for shape in ((5, 32), (32, 48)))
        kernel = client.kernel(config)
        np.testing.assert_array_equal(kernel(src, weights), src @ weights)
        for file in ("ace.js", "mode-json.js", "css/ace.css"):  # what the page needs of a package that is trimmed
            client.service.send("GET", f"/static/ace/{file}")
        buildah("run", *options, container, *image["Healthcheck"]["Test"][1:])
    with running(command) as restarted:
        client = Client(restarted["url"], public_key=restarted["public_key"], token=token)
        if client.service.json("GET", f"/v1/kernels/{kernel.key}")["key"] != kernel.key:
            raise SystemExit("the cache volume lost the kernel")
        if restarted["public_key"] != service["public_key"]:
            raise SystemExit("the key volume lost the key")
    print(f"ok: {kernel} came signed from the container, which is healthy and keeps its cache and key")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", help="an image with Python 3.11 or later, such as python:3.12-slim")
    parser.add_argument("--rootfs", type=Path, help="keep debootstrap's output in this folder, and use it again")
    options = parser.parse_args()
    for program in ("buildah", *(() if options.base else ("debootstrap",))):
        if not shutil.which(program):
            parser.error(f"{program} is not installed")
    with tempfile.TemporaryDirectory(prefix="kernelgen-image-") as name:
        folder = Path(name)
        folder.chmod(0o711)  # the image's user must reach its root and volumes
        buildah = Buildah(folder)
        base = options.base or make_base(buildah, options.rootfs or folder / "rootfs")
        # OCI's format has no health check.
        build = ["bud", "--isolation=chroot", "--format=docker", f"--build-arg=BASE={base}", "--tag=kernelgen"]
        dockerfile = ROOT / "docker" / "Dockerfile"
        files = [f"--file={dockerfile}", f"--ignorefile={dockerfile}.dockerignore"]
        subprocess.run([*buildah.command, *build, *files, ROOT], check=True)
        check(buildah, folder)


if __name__ == "__main__":
    main()
