"""Heavy things that some tests need. Where one is missing the test is skipped, except in CI, where it fails."""

import ctypes
import importlib
import importlib.util
import os
import shutil

import pytest


def missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def program(name):
    return shutil.which(name) or missing(f"{name} is not installed")


def library(name):
    try:
        return ctypes.CDLL(name)
    except OSError:
        return missing(f"{name} is not installed")


def module(name):
    return importlib.import_module(name) if importlib.util.find_spec(name) else missing(f"{name} is not installed")
