"""Settings of the whole run. Without --all, a test marked `covering` runs in part; see support/covering.py."""

import gc
import os

import pytest

from support import covering

# OpenBLAS's idle threads spin in every process that imports NumPy, on cores that other tests need.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
gc.set_threshold(50_000)  # writing IR and importing PyTorch make many objects, and little garbage


def pytest_addoption(parser):
    parser.addoption(
        "--all",
        action="store_true",
        help="run every combination of the tests marked `covering`, and those marked `thorough`",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "covering: run each value of each parameter, and all combinations with --all")
    config.addinivalue_line("markers", "thorough: run only with --all")


@pytest.hookimpl(trylast=True)  # after -k, so that `-k neon` runs every case on neon
def pytest_collection_modifyitems(config, items):
    if not config.getoption("all"):
        spare = covering.spare(items) | {item.nodeid for item in items if item.get_closest_marker("thorough")}
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in spare])
        items[:] = [item for item in items if item.nodeid not in spare]
