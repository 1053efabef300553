"""The releases whose stored files must open: their sources, the first one's fixtures, and the configs in those."""

import os
import shutil
import subprocess
from pathlib import Path

from support import needs

COMMIT = "c82a79e"
MODELS_COMMIT = "d971f4e"  # the first release with whole models
ROOT = Path(__file__).parents[2]
FIXTURES = Path(__file__).with_name("fixtures")
BASE_TARGETS = {"x86_64": "sse41", "aarch64": "neon"}
TUNED_TARGET, TUNED_CPU = "avx2", "a-cpu-model"

# Each config, and values for its runtime sizes that are large enough for several threads.
CALLS = [
    (
        {"op": "matmul", "m": None, "n": 80, "k": 96, "weights": {"const": True}, "bias": "f32"}
        | {"post_ops": [{"op": "relu"}, {"op": "sum"}]},
        {"m": 300},
    ),
    ({"op": "rnn", "cell": "vanilla", "steps": None, "batch": 24, "input": 16, "hidden": 96}, {"steps": 5}),
]

_CONV = {"op": "conv2d", "shape": [1, 32, 28, 28], "out_channels": 32, "kernel": 3, "padding": 1, "layout": "nhwc"}
TUNED = {
    "matmul": {"op": "matmul", "m": 96, "n": 128, "k": 512, "weights": {"const": True}},
    "direct": _CONV | {"algorithm": "direct"},
    "winograd": _CONV | {"algorithm": "winograd_2x3"},
    "depthwise": _CONV | {"groups": 32},
    "rnn": {"op": "rnn", "cell": "lstm", "steps": 4, "batch": 8, "input": 32, "hidden": 64},
}


def unpack_source(folder, commit=COMMIT):
    """Writes the release's three packages under `folder`, and returns the PYTHONPATH that selects them."""
    command = [needs.program("git"), "-C", ROOT, "archive", commit, "kernelgen", "service", "client"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        needs.missing(f"this checkout's history lacks the release, commit {commit}")
    subprocess.run([needs.program("tar"), "-x", "-C", folder], input=archive.stdout, check=True)
    return os.pathsep.join(str(folder / part) for part in ("", "service", "client"))


def copy_fixtures(folder):
    """A copy with the private modes that keys and caches must have, which git does not keep."""
    shutil.copytree(FIXTURES, folder, dirs_exist_ok=True)
    for path in folder.rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)
    return folder
