"""Unchanged packages with ONNX Runtime, and under the switch. `make packages` installs them.

Each is timed in a process of its own, which has those packages ahead of the project's.
"""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import zoo
from benchmarks.batches import ROUNDS, texts
from benchmarks.models import lasting_client
from benchmarks.problem import WrongResult
from benchmarks.record import Row, Unavailable
from kernelgen_client import Client
from kernelgen_client.onnx import install
from kernelgen_client.timing import in_turns

PACKAGES = Path(__file__).parents[1] / ".venv/packages"
TEXTS = 32
WORK = {
    "sentence-transformers": f"`encode`, {TEXTS} paragraphs",
    "optimum": "`ORTModelForFeatureExtraction`, the same",
    "chromadb": "`upsert`, the same",
    "fastembed": "`embed`, the same",
    "rapidocr": "a page of 8 lines",
}
_TOKENIZER = "config.json", "special_tokens_map.json", "tokenizer.json", "tokenizer_config.json", "vocab.txt"


def _minilm() -> Path:
    """The model's folder, with its tokenizer."""
    from huggingface_hub import hf_hub_download

    folder = zoo.MODELS["minilm"].path().parent
    try:
        for name in _TOKENIZER:
            if not (folder / name).exists():
                shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", name), folder / name)
    except OSError as error:
        raise Unavailable(f"MiniLM's tokenizer cannot be fetched: {error}") from error
    return folder


def measure(_: Client, names: Sequence[str] = tuple(WORK)) -> Iterator[Row]:
    if not PACKAGES.exists():
        raise Unavailable("the packages are not installed; run `make packages`")
    for name in names:
        command = [sys.executable, "-m", "benchmarks.packages", name, str(_minilm())]
        variables = os.environ | {"PYTHONPATH": str(PACKAGES)}
        yield json.loads(subprocess.check_output(command, cwd=PACKAGES.parents[1], env=variables).splitlines()[-1])


def _race(name: str, folder: Path) -> Row:
    from importlib.metadata import version

    from benchmarks.programs import PROGRAMS, Work, agree  # it takes the Hugging Face Hub offline

    def opened() -> Work:
        work = PROGRAMS[name](folder, texts(TEXTS))
        results.append(work())  # some packages open their sessions only now
        return work

    results: list[object] = []
    works = {"ONNX Runtime": opened()}
    with lasting_client() as client:
        install(client=client)
        works["× switched"] = opened()
        if name != "rapidocr":  # which has no padding
            install(client=client, padding="skip")
            works['× with `padding="skip"`'] = opened()
    if not all(agree(result, results[0]) for result in results):
        raise WrongResult(f"{name} gives other results under the switch")
    times = in_turns(works, rounds=ROUNDS, settle=True)
    before = times.pop("ONNX Runtime")
    row: Row = {"package": f"{name} {version(name)}", "work": WORK[name], "ONNX Runtime, ms": 1e3 * before}
    return row | {column: before / time for column, time in times.items()}


if __name__ == "__main__":
    print(json.dumps(_race(sys.argv[1], Path(sys.argv[2]))))
