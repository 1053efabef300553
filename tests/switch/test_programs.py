"""Whole programs: the launcher, child processes, and hosts that lack ONNX Runtime or our support."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from kernelgen_client import Client, ConfigError
from kernelgen_client.onnx.switching.refusals import remembering_refusals
from kernelgen_service.cli import main
from support.compiled import compiled
from support.services import PATIENCE, environment, isolated, python  # noqa: F401
from support.switched import linear

# A compiled file stands in, so that no program needs a service. Its weights are the ONNX file's, negated.
CHECK = """
def whose():
    import numpy, onnxruntime
    session = onnxruntime.InferenceSession("m.onnx", onnxruntime.SessionOptions())
    return "ours" if session.run(None, {"x": numpy.ones((1, 4), "f")})[0].any() else "theirs"
"""


@pytest.fixture(autouse=True)
def folder(ort, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    onnx.save(linear(-np.ones((4, 300), "f")), "m.onnx")
    compiled(linear(np.ones((4, 300), "f")), "m.kgm")
    Path("check.py").write_text(CHECK)


def run(*arguments, **variables):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment(**variables), capture_output=True, text=True, timeout=PATIENCE)


@pytest.mark.parametrize(
    "program",
    [["app/main.py"], ["-m", "app.main"], pytest.param(["-c", "import app.main"], marks=pytest.mark.thorough)],
)
def test_the_launcher_runs_a_program_as_python_would(program):
    Path("app").mkdir()
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("MARK = 1")
    Path("app/main.py").write_text(
        "import sys, sitecustomize\n"
        "print(__name__, sys.argv, sys.path, sys.flags, sitecustomize.MARK, 'numpy' in sys.modules)\n"
        "raise KeyError('its own')"
    )
    command = [*program, "--precision", "its own", "--", "-h"]
    plain = run("-O", *command, PYTHONPATH="site")
    launched = run("-Om", "kernelgen_client", "--no-winograd", "--precision", "high", *command, PYTHONPATH="site")
    assert "its own" in plain.stdout and "KeyError" in plain.stderr
    assert (launched.returncode, launched.stdout, launched.stderr) == (plain.returncode, plain.stdout, plain.stderr)


def test_the_launcher_refuses_a_wrong_option():
    done = run("-m", "kernelgen_client", "--precision=hihg", "check.py")
    assert done.returncode == 2 and "precision: expected" in done.stderr


def test_the_launcher_switches_a_program_and_its_spawned_children():
    Path("app.py").write_text(
        "import multiprocessing, check\n"
        "if __name__ == '__main__':\n"
        "    import onnxruntime.datasets, importlib.metadata\n"
        "    assert onnxruntime.__version__ == importlib.metadata.version('onnxruntime')\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        print(check.whose(), pool.apply(check.whose))"
    )
    done = run("-m", "kernelgen_client", "--compiled", "m.onnx=m.kgm", "app.py")
    assert (done.stdout.split(), done.stderr) == (["ours", "ours"], "")


def test_install_waits_for_the_import_and_reaches_a_subprocess():
    program = f"""{CHECK}
import subprocess, sys, kernelgen_client.onnx
kernelgen_client.onnx.install(compiled={{"m.onnx": "m.kgm"}})
assert "onnxruntime" not in sys.modules
print(whose(), flush=True)
subprocess.run([sys.executable, "-c", "import check; print(check.whose())"])
"""
    assert python(program).split() == ["ours", "ours"]


def test_with_no_onnx_runtime():
    program = f"""{CHECK}
import importlib.machinery, importlib.util, kernelgen_client.onnx as ours
find = importlib.machinery.PathFinder.find_spec
importlib.machinery.PathFinder.find_spec = lambda name, *more: None if name == "onnxruntime" else find(name, *more)
assert not importlib.util.find_spec("onnxruntime")
ours.install()
assert importlib.util.find_spec("onnxruntime")
from onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
ours.install(compiled={{"m.onnx": "m.kgm"}}, background=True, padding="skip")
assert isinstance(InferenceSession("m.kgm"), ours.InferenceSession)
try:
    InferenceSession("absent.onnx")
except NoSuchFile:
    print(whose())
"""
    assert python(program) == "ours"


def test_on_a_system_that_we_do_not_support():
    """It takes away what Windows lacks, once the libraries that would have other builds there are imported."""
    program = f"""{CHECK}
import logging, mmap, os, sys, numpy, onnxruntime, subprocess, tempfile
sys.platform = "win32"
sys.modules.update(fcntl=None, resource=None, pwd=None)
for name in "uname fork register_at_fork geteuid getuid sched_getaffinity sysconf preadv O_NONBLOCK O_TMPFILE".split():
    delattr(os, name)
for name in "MAP_PRIVATE MAP_ANONYMOUS PROT_READ PROT_WRITE PROT_EXEC MADV_HUGEPAGE".split():
    delattr(mmap, name)
import kernelgen, kernelgen_service, kernelgen_client.__main__, kernelgen_client.onnx, kernelgen_client.quantize
logging.basicConfig(stream=sys.stdout)
kernelgen_client.onnx.install(compiled={{"m.onnx": "m.kgm"}})
print(whose())
"""
    line, whose = python(program).splitlines()
    assert "this is win32" in line and whose == "theirs"


def test_the_embedded_services_refusal_is_remembered_until_something_changes(monkeypatch):
    def refusal(config):
        def ask():
            asked.append(config)
            raise ConfigError(f"refusal {len(asked)}")

        with pytest.raises(ConfigError) as error:
            remembering_refusals(Client(), config, ask)
        return str(error.value)

    asked = []
    assert [refusal({"a": number}) for number in (1, 2, 1)] == ["refusal 1", "refusal 2", "refusal 1"]
    monkeypatch.setenv("KERNELGEN_MAX_GRAPH_BODY", "99999999")
    assert [refusal({"a": 1}) for _ in range(2)] == ["refusal 3"] * 2
    main(["cache", "clear"])
    assert refusal({"a": 1}) == "refusal 4"
