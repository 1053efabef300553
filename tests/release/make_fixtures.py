"""Writes fixtures/ with the release's own code: `PYTHONPATH=tests python -m release.make_fixtures`.

The fixtures stand for files that users hold, so they are never remade to suit a change. The signing key among them
signs nothing else.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from release import frozen, public_names
from release.frozen import BASE_TARGETS, CALLS, FIXTURES
from support.services import COMMAND, Service

CONFIGS = [config for config, _ in CALLS]


def kernelgen(*arguments):
    subprocess.run([*COMMAND, *map(str, arguments)], check=True)


def write_built_files():
    """An artifact, and the C example with its header and object, for each architecture."""
    (FIXTURES / "c").mkdir()
    for name in ("main.c", "layer.json"):
        source = subprocess.check_output(["git", "show", f"{frozen.COMMIT}:examples/c/{name}"], cwd=frozen.ROOT)
        (FIXTURES / "c" / name).write_bytes(source)
    for target in BASE_TARGETS.values():
        kernelgen("build", json.dumps(CONFIGS[0]), "--target", target, "-o", FIXTURES / f"{target}.kgen")
        (folder := FIXTURES / "c" / target).mkdir()
        outputs = ["-o", folder / "layer.o", "-o", folder / "layer.h"]
        kernelgen("build", FIXTURES / "c" / "layer.json", "--target", target, "--prefix", "layer", *outputs)


def write_fetched_files(service):
    """A bundle and a client's cache. Fetching them fills the service's cache too."""
    from kernelgen_client import Client

    targets = ",".join(BASE_TARGETS.values())
    kernelgen("bundle", json.dumps(CONFIGS), "--target", targets, "--url", service.url, "-o", FIXTURES / "model.bundle")
    with Client(service.url, cache_dir=FIXTURES / "cache", public_key=service.public_key) as client:
        for config in (*CONFIGS, {"op": "runtime", "abi": 1}):
            for target in BASE_TARGETS.values():
                client.artifact(config, target)


def report_tuned_schedules(service):
    """The second candidate of each config. Returns those schedules."""
    schedules = {}
    for name, config in frozen.TUNED.items():
        asked = {"config": config, "target": frozen.TUNED_TARGET, "cpu": frozen.TUNED_CPU}
        schedules[name] = service.http.post("/v1/tuning/candidates", json=asked).json()["candidates"][1]["schedule"]
        service.http.post("/v1/tuning", json=asked | {"schedule": schedules[name], "speedup": 1.1}).raise_for_status()
    return schedules


def write_names(service):
    (FIXTURES / "names").mkdir()
    for kind, listing in public_names.listings(service.http).items():
        (FIXTURES / "names" / f"{kind}.txt").write_text("".join(f"{line}\n" for line in sorted(set(listing()))))


def main(source):
    os.environ["PYTHONPATH"] = frozen.unpack_source(source)
    sys.path[:0] = os.environ["PYTHONPATH"].split(os.pathsep)
    shutil.rmtree(FIXTURES, ignore_errors=True)
    FIXTURES.mkdir()
    write_built_files()
    with Service(FIXTURES, cache_dir=FIXTURES / "cache") as service:
        write_fetched_files(service)
        write_names(service)
        # A client files its cache under the service's URL.
        facts = {"url": service.url, "public_key": service.public_key, "tuned": report_tuned_schedules(service)}
        service.process.terminate()  # a clean exit leaves the database in one file
        service.process.wait()
    (FIXTURES / "facts.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
