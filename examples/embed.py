"""Embed sentences with all-MiniLM-L6-v2, and show which one is nearest to each."""

import argparse

import numpy as np
from tokenizers import Tokenizer

from kernelgen_client.onnx import InferenceSession

MODEL = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The cat sits on the mat.",
    "A kitten is resting on a rug.",
    "The ferry leaves at seven, unless the fog is too thick.",
    "Bad weather may delay the morning boat.",
]


def embed(session: InferenceSession, tokenizer: Tokenizer, sentences: list[str]) -> np.ndarray:
    """Mean-pool each sentence's token states, and normalise the result to unit length."""
    tokenizer.enable_padding()  # to the longest: any batch and any length run on the same code
    encoded = tokenizer.encode_batch(sentences)
    ids = np.array([x.ids for x in encoded])
    mask = np.array([x.attention_mask for x in encoded])
    states = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})[0]
    sums = (states * mask[..., None]).sum(1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    from huggingface_hub import hf_hub_download  # imported here, since serve_embeddings.py does not need it

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    sentences = parser.parse_args().sentences
    if len(sentences) < 2:
        parser.error("give at least two sentences")
    session = InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"), padding="skip")  # `embed` reads no padding
    vectors = embed(session, Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")), sentences)
    similarity = vectors @ vectors.T
    np.fill_diagonal(similarity, -np.inf)
    for sentence, row in zip(sentences, similarity, strict=True):
        print(f"{row.max():.2f}  {sentence!r} is nearest to {sentences[row.argmax()]!r}")


if __name__ == "__main__":
    main()
