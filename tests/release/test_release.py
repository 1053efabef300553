"""What the first release wrote still works. See frozen.py."""

import json
import pickle
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from kernelgen import reference
from kernelgen.building import compiler
from kernelgen.building.recipe import Recipe
from kernelgen.config import parse
from kernelgen_client import Client, kernel
from kernelgen_client.fetching.artifact import Artifact
from release import frozen, public_names
from release.frozen import CALLS, FIXTURES
from support import kernels, needs, probe
from support.services import Service, isolated, python  # noqa: F401

FACTS = json.loads((FIXTURES / "facts.json").read_text())
TARGET = frozen.BASE_TARGETS[platform.machine()]
CALLER = Path(__file__).with_name("caller.py")


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """Today's, upgraded in place: it has the release's signing key, cache and tuning records."""
    folder = frozen.copy_fixtures(tmp_path_factory.mktemp("upgraded"))
    with Service(folder, cache_dir=folder / "cache") as running:
        yield running


def todays_keys():
    return {Recipe.of(parse(config), TARGET).key for config, _ in CALLS}


def run_caller(folder, **settings):
    """Runs caller.py on three threads with these KERNELGEN_ settings, and checks all its results. Returns the keys."""
    needs.library("libgomp.so.1")
    calls = [(config, reference.example(parse(config), **sizes)) for config, sizes in CALLS]
    (folder / "job").write_bytes(pickle.dumps({"calls": calls, "target": TARGET}))
    settings = {"cache_dir": folder / "empty", "num_threads": 3} | settings
    variables = {f"KERNELGEN_{name.upper()}": value for name, value in settings.items()}
    python(CALLER.read_text(), folder / "job", folder / "results", **variables)
    results = pickle.loads((folder / "results").read_bytes())
    assert results["workers"] == 2
    for (config, arguments), outputs in zip(calls, results["outputs"], strict=True):
        assert [reference.mismatch(parse(config), arguments, each) for each in outputs] == [None] * 6
    return set(results["keys"])


def test_its_bundle(tmp_path):
    keys = run_caller(tmp_path, bundle=FIXTURES / "model.bundle", public_key=FACTS["public_key"])
    assert not keys & todays_keys()


def test_its_clients_cache(tmp_path):
    cache = frozen.copy_fixtures(tmp_path / "copy") / "cache"
    keys = run_caller(tmp_path, url=FACTS["url"], cache_dir=cache, public_key=FACTS["public_key"])
    unkeyed = Client(FACTS["url"], cache_dir=cache, offline=True)
    assert keys == {unkeyed.artifact(config, TARGET).manifest["key"] for config, _ in CALLS}


def test_its_artifact_on_todays_runtime():
    config, sizes = CALLS[0]
    artifact = Artifact.decode((FIXTURES / f"{TARGET}.kgen").read_bytes())
    loaded = kernel.load(*artifact, probe.runtime_artifact)
    arguments = reference.example(parse(config), **sizes)
    with kernels.threads(3):
        dst = loaded(**arguments | {"dst": arguments["dst"].copy()})
    assert reference.mismatch(parse(config), arguments, {"dst": dst}) is None


def test_its_signing_key_and_its_services_cache(service):
    assert service.public_key == FACTS["public_key"]
    stored = (FIXTURES / f"{TARGET}.kgen").read_bytes()
    key = Artifact.decode(stored).manifest["key"]
    assert service.http.get(f"/v1/kernels/{key}/artifact").content == stored
    assert key in service.http.get("/v1/kernels").text


@pytest.mark.parametrize("name", frozen.TUNED)
def test_its_tuning_records(name, service):
    config, recorded = frozen.TUNED[name], FACTS["tuned"][name]
    asked = {"config": config, "target": frozen.TUNED_TARGET, "cpu": frozen.TUNED_CPU}
    offer = service.http.post("/v1/tuning/candidates", json=asked).json()
    assert offer["current"] != offer["candidates"][0]["key"], "the record no longer selects a schedule"
    (chosen,) = (candidate["schedule"] for candidate in offer["candidates"] if candidate["key"] == offer["current"])
    decisions = (recorded.keys() & chosen.keys()) - {"reason"}
    assert {field: chosen[field] for field in decisions} == {field: recorded[field] for field in decisions}
    kernels.check(config, frozen.TUNED_TARGET, schedule=chosen)


@pytest.mark.parametrize(
    "rebuilt", [(), ("object",), ("object", "header")], ids=lambda forms: "+".join(forms) or "none"
)
def test_its_c_program(rebuilt, tmp_path):
    shutil.copytree(FIXTURES / "c" / TARGET, tmp_path, dirs_exist_ok=True)
    recipe = Recipe.of(parse(json.loads((FIXTURES / "c" / "layer.json").read_text())), TARGET)
    for form in rebuilt:
        (tmp_path / f"layer.{form[0]}").write_bytes(compiler.render(recipe, form, "layer"))
    flags = ["-O1", "-fopenmp", "-I.", "-Wall", "-Wextra", "-Werror"]
    command = [needs.program("gcc"), *flags, FIXTURES / "c" / "main.c", "layer.o", "-o", "layer"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert subprocess.check_output(tmp_path / "layer") == b"0 errors; the threaded result is identical\n"


@pytest.mark.parametrize("kind", sorted(path.stem for path in (FIXTURES / "names").iterdir()))
def test_its_public_names(kind, service):
    if kind == "pytorch":
        needs.module("torch")
    released = set((FIXTURES / "names" / f"{kind}.txt").read_text().splitlines())
    assert released
    assert sorted(released - set(public_names.listings(service.http)[kind]())) == []
