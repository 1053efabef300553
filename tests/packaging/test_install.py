"""The packages, installed in new environments outside the checkout. pip needs its index, or a cache of it."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support import needs
from support.services import environment, matmul, shared

ROOT = Path(__file__).parents[2]
CONFIG = json.dumps(matmul(3))
PROGRAM = f"""if True:
    import numpy as np, kernelgen_client, sys
    assert kernelgen_client.__file__.startswith(sys.prefix)
    print(kernelgen_client.Client().kernel({CONFIG})(np.ones((2, 3), "f4"), np.ones((3, 4), "f4")).sum())
"""


def run(*command, cwd, check=True, **env):
    clean = {"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": ""}
    env = environment(KERNELGEN_CACHE_DIR=cwd / "cache", XDG_CONFIG_HOME=cwd / "config", **clean) | env
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
    assert (done.returncode == 0) == check, done.stdout + done.stderr
    return (done.stdout if check else done.stderr).strip()


def install(folder, *requirements):
    """Returns the new environment's bin folder."""
    venv.create(folder / "env", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "env/bin/python"]
    run(*pip, "install", "--quiet", "--no-compile", *requirements, cwd=folder)
    return folder / "env/bin"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The sources as they are now, committed to a new repository."""
    folder, git = tmp_path_factory.mktemp("repository"), needs.program("git")
    for name in ("kernelgen", "service", "client"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    settings = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*settings, "commit", "--no-verify", "-m", "sources"]):
        run(git, *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def full(repository, tmp_path_factory):
    """From a wheel that is built from the source archive, with only the dependencies that it declares."""
    folder = tmp_path_factory.mktemp("full")
    needs.module("build")
    run(sys.executable, "-m", "build", "--outdir", folder, repository, cwd=folder)
    return install(folder, *folder.glob("*.whl"))


@pytest.fixture(scope="module")
def thin(repository, tmp_path_factory):
    return install(tmp_path_factory.mktemp("thin"), f"git+{repository.as_uri()}#subdirectory=client")


def test_the_wheel_runs_a_kernel_with_no_server_to_start(full, tmp_path):
    assert "correct" in run(full / "kernelgen", "bench", CONFIG, "--seconds=0.01", "--threads=1", cwd=tmp_path)
    assert run(full / "python", "-c", PROGRAM, cwd=tmp_path) == "24.0"
    packed = full.parent.glob("lib/*/site-packages/kernelgen_service/page/*")
    assert {file.name for file in packed} == {file.name for file in ROOT.glob("service/kernelgen_service/page/*")}


def test_the_full_package_from_a_git_url(repository, tmp_path):
    programs = install(tmp_path, "--no-deps", f"git+{repository.as_uri()}")
    [packages] = programs.parent.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert "sse41" in run(programs / "kernelgen", "targets", cwd=tmp_path)


def test_the_thin_client_has_no_compiler_and_uses_a_service(thin, tmp_path):
    absent = "from importlib.util import find_spec; print(any(map(find_spec, ['kernelgen', 'llvmlite', 'fastapi'])))"
    assert run(thin / "python", "-c", absent, cwd=tmp_path) == "False"
    assert "only the thin client is installed" in run(thin / "python", "-c", PROGRAM, cwd=tmp_path, check=False)
    assert run(thin / "python", "-c", PROGRAM, cwd=tmp_path, KERNELGEN_URL=shared().url, PATH="") == "24.0"


def test_the_thin_client_runs_from_a_locally_signed_bundle(full, thin, tmp_path):
    run(full / "kernelgen", "bundle", CONFIG, "--target=sse41,neon", "-o", "app.bundle", cwd=tmp_path)
    env = {"KERNELGEN_BUNDLE": "app.bundle", "KERNELGEN_PUBLIC_KEY": run(full / "kernelgen", "key", cwd=tmp_path)}
    assert run(thin / "python", "-c", PROGRAM, cwd=tmp_path, KERNELGEN_CACHE_DIR="unused", **env) == "24.0"
    assert not (tmp_path / "unused").exists()
