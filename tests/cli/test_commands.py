"""The `kernelgen` command. Except for `serve`, it is called in this process, against one shared service."""

import io
import json
import subprocess
import zipfile
from importlib import metadata
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from kernelgen import reference
from kernelgen.config import parse
from kernelgen.hardware.targets import TARGETS
from kernelgen_client import Client, ServiceError, __version__, host, host_targets
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_service.cli import COMMANDS, bench
from kernelgen_service.settings import Settings
from support.services import COMMAND, assert_multiplies, environment, isolated, matmul, python, shared  # noqa: F401

CONFIG = json.dumps(matmul(3))


def test_help(kernelgen):
    assert all(name in kernelgen("--help") and f"kernelgen {name}" in kernelgen(name, "--help") for name in COMMANDS)
    assert "invalid choice" in kernelgen("biuld", fails=True)


def test_targets(kernelgen):
    rows = {line.split()[0]: line.split() for line in kernelgen("targets").splitlines() if line}
    assert rows.keys() >= TARGETS.keys()
    assert rows[host_targets()[0]][2] == "best"
    assert json.loads(kernelgen("targets", "--json"))["host"] == host_targets()


def test_build_writes_every_form_for_a_foreign_target(kernelgen):
    files = [f"--output=k.{suffix}" for suffix in ("o", "h", "s", "ll", "kgen", "json")]
    kernelgen("build", CONFIG, "--target", "NEON", "--prefix", "mm", *files)
    assert Path("k.o").read_bytes()[:4] == b"\x7fELF"
    assert all("mm_call" in Path(name).read_text() for name in ("k.h", "k.s", "k.ll"))
    assert Artifact.decode(Path("k.kgen").read_bytes()).manifest == json.loads(Path("k.json").read_text())
    assert Path("k.kgen").read_bytes() == Client().artifact(CONFIG, "neon").encode()


def test_a_config_comes_from_a_file_text_or_standard_input(kernelgen, monkeypatch):
    Path("my config.json").write_bytes(json.dumps(matmul(3), indent=2).replace("\n", "\r\n").encode("utf-16"))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(CONFIG.encode("utf-8-sig"))))
    assert len({kernelgen("build", source, "--form", "header") for source in ("my config.json", CONFIG, "-")}) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["build", "missing.json"], "missing.json: No such file"),
        (["build", '{"op": "matmul",}'], "line 1 column"),
        (["build", '{"op": "matmul", "m": 1, "n": 1, "kk": 1}'], "kk: unknown field"),
        (["build", CONFIG, "--target", "avx3"], "target: unknown target"),
        (["build", CONFIG, "-o", "k.o", "-o", "k.exe"], "k.exe: end the name"),
        (["build", CONFIG, "-o", "k.o", "--prefix", "my-kernel"], "prefix: "),
        (["build", "c.json", "-o", "./c.json"], "overwrite the config"),
        (["run", "c.json", "source=x.npy", "-o", "y.npy"], "source: no such argument"),
        (["run", "c.json", "src=c.json", "-o", "y.npy"], "src: c.json is not a readable .npy"),
        (["run", "c.json", "-o", "y.npy"], "src"),
        (["run", "c.json", "-o", "h_n=y.npy"], "h_n: no such output"),
        (["run", "c.json", "x.npy", "-o", "y.npy"], "not NAME=VALUE"),
        (["bench", json.dumps(matmul(3) | {"m": None})], "--size m="),
        (["bench", CONFIG, "--size", "m=4"], "m is not a runtime size"),
        (["bench", json.dumps(matmul(3) | {"m": None, "sizes": {"m": {"max": 8}}}), "--size", "m=9"], "from 0 to 8"),
        (["bench", CONFIG, "--threads", "0"], "at least 1"),
        (["bench", '{"op": "runtime", "abi": 1}'], "not a kernel"),
        (["tune", CONFIG, "--size", "m=4"], "no config has"),
        (["tune", CONFIG, "--target", "sm_90"], "only CPU targets"),
        (["tune", json.dumps(matmul(3) | {"m": None}), "--size", f"m={10**18}"], "src: the shape"),
        (["bundle", f"[{CONFIG}, {{}}]", "--target", "avx2", "-o", "b"], "[1]: op"),
        (["bundle", "[]", "--target", "avx2", "-o", "b"], "empty"),
        (["bundle", "c.json", "--target", "avx2", "-o", "c.json"], "overwrite"),
        (["serve", "--cache-size", "lots"], "--cache-size: "),
        (["serve", "--port", "0", "--tls-cert", "missing.pem"], "missing.pem"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else value,
)
def test_mistakes_are_named_and_write_nothing(kernelgen, arguments, message):
    Path("c.json").write_text(CONFIG)
    assert message in kernelgen(*arguments, fails=True)
    assert [(path.name, path.read_text()) for path in Path().iterdir() if path.is_file()] == [("c.json", CONFIG)]


def test_a_variable_matters_only_where_it_is_used(kernelgen, monkeypatch):
    key = kernelgen("key")
    monkeypatch.setenv("KERNELGEN_PORT", "tcp://127.0.0.1:80")  # as Kubernetes sets it
    assert Settings().port == 8000
    monkeypatch.setenv("KERNELGEN_WORKERS", "many")
    assert kernelgen("key") == key
    assert kernelgen("serve", fails=True).startswith("kernelgen serve: KERNELGEN_WORKERS: ")


def test_a_source_tree_without_metadata(kernelgen, monkeypatch):
    monkeypatch.setattr(metadata.Distribution, "discover", lambda **_: iter(()))
    assert kernelgen("--version") == f"kernelgen {__version__}\n"


def test_serve_on_a_port_in_use(tmp_path):
    command = [*COMMAND, "serve", f"--port={shared().http.base_url.port}", f"--cache-dir={tmp_path}"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "in use" in done.stderr


def test_run(kernelgen):
    src, weights = np.arange(6, dtype="f4").reshape(2, 3), np.arange(12, dtype="f4").reshape(3, 4)
    np.save("x.npy", src.astype(">f4"))
    np.save("w.npy", np.asfortranarray(weights))
    config = json.dumps(matmul(3) | {"post_ops": [{"op": "mul", "arg": "gain", "broadcast": "tensor"}]})
    kernelgen("run", config, "src=x.npy", "-o", "y", "weights=w.npy", "gain=0.5")
    np.testing.assert_array_equal(np.load("y"), src @ weights / 2)
    np.save("x.npy", src.astype("f8"))
    assert "float64" in kernelgen("run", config, "src=x.npy", "weights=w.npy", "gain=1", "-o", "y", fails=True)


def test_run_with_types_that_npy_cannot_name(kernelgen):
    np.save("x.npy", np.full((2, 3), 0.5, ml_dtypes.bfloat16))
    np.save("w.npy", np.ones((3, 4), "f4"))
    kernelgen("run", json.dumps(matmul(3) | {"src": "bf16", "dst": "f8_e5m2"}), "src=x.npy", "weights=w.npy", "-oy.npy")
    assert np.load("y.npy").view(ml_dtypes.float8_e5m2).astype("f4").tolist() == [[1.5] * 4] * 2


def test_bench_checks_and_then_times(kernelgen, monkeypatch):
    quickly = ("--seconds", "0.01", "--threads", "1")
    fused = json.dumps(matmul(3) | {"m": None, "post_ops": [{"op": "sum"}]})
    output = kernelgen("bench", fused, "--size", "m=5", *quickly)
    assert "GFLOP/s" in output and "over the NumPy reference" in output
    figures = json.loads(kernelgen("bench", CONFIG, "--json", *quickly))
    assert figures["threads"] == 1 and figures["seconds"] > 0 and figures["numpy_seconds"] > 0 and figures["blas"]
    monkeypatch.setattr(reference, "mismatch", lambda *_: "dst: 1 of 8 wrong")
    assert "the result is wrong" in kernelgen("bench", CONFIG, fails=True)


@pytest.mark.parametrize(
    ("fields", "is_blas"),
    [
        ({}, True),
        ({"weights": {"transposed": True, "const": True}, "bias": "f32", "post_ops": ["relu"]}, True),
        ({"batch": 2, "dst": {"transposed": True}, "bias": "f32"}, True),
        ({"post_ops": [{"op": "relu", "alpha": 0.1}]}, False),
        ({"src": {"scale": "tensor"}}, False),
        ({"bias": "bf16"}, False),
    ],
)
def test_bench_uses_the_blas_where_it_computes_the_same(fields, is_blas):
    config = parse(matmul(3) | fields)
    arguments = reference.example(config)
    expected = reference.evaluate(config, arguments)["dst"]
    call = bench._blas(config, arguments, np.zeros_like(expected))
    assert (call is not None) == is_blas
    if call:
        np.testing.assert_allclose(call().swapaxes(-1, -2) if config.dst.transposed else call(), expected, atol=1e-5)


def test_tune_prints_a_schedule_that_build_takes(kernelgen):
    output = kernelgen("tune", CONFIG, "--budget", "0.01", "--dry-run")
    schedule = output.partition("schedule ")[2].splitlines()[0]
    manifest = json.loads(kernelgen("build", CONFIG, "--schedule", schedule, "--form", "manifest"))
    assert manifest["schedule"] == json.loads(schedule)
    assert host.cpu_model() in output


def test_cache(kernelgen):
    key = Client().kernel(CONFIG).key
    assert "client 2 kernels" in " ".join(kernelgen("cache").split())  # with the runtime
    for folder in ("cache", str(shared().cache_dir)):
        [row] = [row for row in kernelgen("cache", "list", "--cache-dir", folder).splitlines() if key[:12] in row]
        assert row.endswith("matmul m=2 n=4 k=3")
    Path("cache/notes.txt").touch()
    assert "client 0 kernels" in " ".join(kernelgen("cache", "clear").split())
    assert Path("cache/notes.txt").exists()


def test_a_bundle_gives_the_best_target_that_it_holds(kernelgen, monkeypatch):
    Path("configs.json").write_text(json.dumps([matmul(3), matmul(4)]))
    lowest_two = host_targets()[-2:]
    command = ("bundle", "configs.json", "--target", ",".join(lowest_two), "--target", "neon", "--target", "sse41")
    assert shared().public_key in kernelgen(*command, "-o", "a.bundle")
    kernelgen(*command, "-o", "b.bundle")
    assert Path("a.bundle").read_bytes() == Path("b.bundle").read_bytes()
    assert len(zipfile.ZipFile("a.bundle").namelist()) == 2 * len({*lowest_two, "neon", "sse41"}) + 2

    monkeypatch.setenv("KERNELGEN_BUNDLE", "a.bundle")
    client = Client(public_key=shared().public_key, offline=True)
    assert client.kernel(matmul(4)).target == lowest_two[0]
    assert_multiplies(client.kernel(matmul(3), lowest_two[-1]))
    with pytest.raises(ServiceError, match=r"not in the bundle a\.bundle"):
        client.kernel(matmul(5))
    assert not Path("cache").exists()
    assert_multiplies(Client().kernel(matmul(5)))
