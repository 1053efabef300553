"""For generate.py: its options, finding a model's files, and reading its weights."""

import argparse
import json
from pathlib import Path

import ml_dtypes  # noqa: F401 - teaches NumPy the bfloat16 that safetensors asks it for
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

from kernelgen_client import get_num_threads


def options(description: str, model: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=model, help="a name on the Hugging Face hub or a folder (%(default)s)")
    parser.add_argument("--url", help="a running `kernelgen serve`; by default KERNELGEN_URL or an embedded service")
    parser.add_argument("--threads", type=int, default=get_num_threads(), help="for kernelgen and PyTorch alike")
    return parser


def folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def read(folder: Path) -> tuple[dict, dict[str, np.ndarray]]:
    """The model's settings, and its tensors in f32."""
    tensors = load_file(folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    return settings, {name: tensor.astype(np.float32, copy=False) for name, tensor in tensors.items()}
