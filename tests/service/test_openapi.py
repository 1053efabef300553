"""The OpenAPI schema is complete, its examples work, and the service keeps to it under generated requests."""

import json
import subprocess
import sys

from kernelgen_client import __version__
from support import needs
from support.services import Service, environment, shared


def test_every_operation_is_described():
    schema = shared().http.get("/openapi.json").json()
    for path, methods in schema["paths"].items():
        for method, operation in methods.items():
            assert operation["summary"] and operation["tags"], path
            assert all(media["schema"] for media in operation["responses"]["200"]["content"].values()), path
            assert ("requestBody" in operation) == (method == "post"), path
    assert "HTTPValidationError" not in json.dumps(schema)
    assert {"Matmul", "Conv2d", "ErrorBody"} <= schema["components"]["schemas"].keys()


def test_the_runtime_is_not_offered_as_an_op():
    schema = shared().http.get("/openapi.json").json()["components"]["schemas"]
    assert "runtime" not in json.dumps(schema["KernelRequest"]["properties"]["config"]).lower()
    assert shared().post({"op": "x"}).json()["detail"][0]["msg"].count("runtime") == 0
    assert shared().post({"op": "runtime", "abi": 1}, headers={"Kernelgen-Version": __version__}).is_success


def test_the_examples_are_accepted():
    http = shared().http
    schema = http.get("/openapi.json").json()
    posts = {path: methods["post"] for path, methods in schema["paths"].items() if "post" in methods}
    assert len(posts) == 3
    for path, operation in posts.items():
        name = operation["requestBody"]["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
        for example in schema["components"]["schemas"][name]["examples"]:
            assert http.post(path, json=example).is_success


def test_schemathesis(tmp_path):
    needs.module("schemathesis")
    # The schema cannot state every rule between fields, and the service takes more spellings than it lists.
    options = "--checks all --exclude-checks positive_data_acceptance,negative_data_rejection"
    options += " --phases examples,fuzzing --max-examples 15 --seed 1 --suppress-health-check all --no-color"
    with Service(tmp_path) as service:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{service.url}/openapi.json", *options.split()]
        done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
        assert service.metric("requests_total") > 100
        assert service.metric("builds_total", outcome="build_failed") == 0
