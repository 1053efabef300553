"""Programs that use packages which were written for ONNX Runtime. None of them knows of kernelgen.

Each takes the folder of a BERT model, with its `model.onnx` and its tokenizer, and some texts. It opens the package,
and returns a function that does the work.
"""

import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Work = Callable[[], Any]
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "ANONYMIZED_TELEMETRY": "False"}
os.environ |= NO_TELEMETRY | {"HF_HUB_OFFLINE": "1"}


def sentence_transformers(folder: Path, texts: list[str]) -> Work:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), backend="onnx", device="cpu")
    return lambda: model.encode(texts, normalize_embeddings=True)


def optimum(folder: Path, texts: list[str]) -> Work:
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = ORTModelForFeatureExtraction.from_pretrained(folder)

    def work() -> Any:
        batch = tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
        return model(**batch).last_hidden_state[batch["attention_mask"] == 1].numpy()

    return work


def chromadb(folder: Path, texts: list[str]) -> Work:
    from chromadb import EphemeralClient, Settings
    from chromadb.utils.embedding_functions import ONNXMiniLM_L6_V2

    embedder = ONNXMiniLM_L6_V2()
    embedder.DOWNLOAD_PATH = folder.parent  # so that it downloads nothing
    embedder.EXTRACTED_FOLDER_NAME = folder.name
    client = EphemeralClient(Settings(anonymized_telemetry=False))
    collection = client.create_collection(uuid.uuid4().hex, embedding_function=embedder)
    ids = [str(number) for number in range(len(texts))]

    def work() -> Any:
        collection.upsert(ids, documents=texts)
        return collection.get(ids, include=["embeddings"])["embeddings"]

    return work


def fastembed(folder: Path, texts: list[str]) -> Work:
    from fastembed import TextEmbedding

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = TextEmbedding(name, cache_dir=str(folder.parent), specific_model_path=str(folder))
    return lambda: np.array(list(model.embed(texts)))


def rapidocr(folder: Path, texts: list[str]) -> Work:
    """Reads a page with the start of eight texts. The package has its three models inside it."""
    from PIL import Image, ImageDraw
    from rapidocr import RapidOCR

    page = Image.new("RGB", (960, 736), "white")
    for number, text in enumerate(texts[:8]):
        ImageDraw.Draw(page).text((40, 40 + 84 * number), text[:40], "black", font_size=36)
    engine = RapidOCR(params={"Global.log_level": "error"})
    return lambda: list(engine(np.array(page)).txts)


PROGRAMS = {
    "sentence-transformers": sentence_transformers,
    "optimum": optimum,
    "chromadb": chromadb,
    "fastembed": fastembed,
    "rapidocr": rapidocr,
}


def agree(result: Any, expected: Any) -> bool:
    """Texts must be equal, and numbers within a thousandth of the largest."""
    if isinstance(expected, list):
        return bool(expected and result == expected)
    return bool(result.shape == expected.shape and abs(result - expected).max() <= 1e-3 * abs(expected).max())
