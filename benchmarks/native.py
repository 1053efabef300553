"""Where the peers that are not Python packages lie: a conda-forge environment."""

import os
from pathlib import Path

PREFIX = Path(os.environ.get("BENCHMARK_PEERS") or Path(__file__).parents[1] / "build/peers").expanduser()


def library(name: str) -> Path:
    return PREFIX / "lib" / name
