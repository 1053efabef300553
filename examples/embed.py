"""Embed sentences with all-MiniLM-L6-v2 on kernelgen's kernels, and compare results and times with PyTorch's."""

import statistics
import sys
import time
import timeit

import hub
import numpy as np
import torch
from bert import Encoder
from transformers import AutoModel, AutoTokenizer

from kernelgen_client import Client, set_num_threads

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOLERANCE = 1e-4
SENTENCES = [
    "The cat sits on the mat.",
    "A kitten is resting on a rug.",
    "Matrix products take most of a transformer's time.",
    "Nearly all the work in a neural network is multiplying one large table of numbers by another.",
    "The ferry to the island leaves at seven, unless the fog is too thick for the pilot to see the harbour lights.",
    "Bad weather may delay the morning boat.",
    "Bread",
    "Mix the flour, water, salt and yeast, leave the dough in a warm place until it has doubled, shape it into a loaf, "
    "let it rise once more, and bake it in a very hot oven until the crust is dark and it sounds hollow.",
]


@torch.inference_mode()
def with_pytorch(model, inputs) -> np.ndarray:
    """The mean over each sentence's tokens, at unit length, as sentence-transformers pools this model."""
    sums = (model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1)
    return torch.nn.functional.normalize(sums).numpy()


def milliseconds(work) -> float:
    return 1e3 * statistics.median(timeit.repeat(work, number=1, repeat=15))


def main() -> int:
    parser = hub.options(__doc__, MODEL)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    options = parser.parse_args()
    set_num_threads(options.threads)
    torch.set_num_threads(options.threads)
    folder, sentences = hub.folder(options.model), options.sentences

    start = time.perf_counter()
    with Client(options.url) as client:
        encoder = Encoder(client, *hub.read(folder))
    print(f"{encoder.kernel_count} kernels for {encoder.score.target}, ready in {time.perf_counter() - start:.2f} s")

    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModel.from_pretrained(folder)
    tokens = tokenizer(sentences, truncation=True)["input_ids"]
    batch = tokenizer(sentences, truncation=True, padding=True, return_tensors="pt")
    singles = [tokenizer(sentence, truncation=True, return_tensors="pt") for sentence in sentences]

    vectors = encoder(tokens)
    similarity = vectors @ vectors.T - 3 * np.eye(len(vectors))
    for sentence, row in zip(sentences, similarity, strict=True) if len(sentences) > 1 else ():
        print(f"  {row.max():.2f}  {sentence[:50]!r} is nearest to {sentences[row.argmax()][:50]!r}")
    difference = abs(vectors - with_pytorch(model, batch)).max()
    print(f"Largest difference from PyTorch: {difference:.1e}")

    print(f"{len(tokens)} sentences of {', '.join(str(len(ids)) for ids in tokens)} tokens, {options.threads} threads:")
    races = {
        "one by one": (lambda: [encoder([ids]) for ids in tokens], lambda: [with_pytorch(model, x) for x in singles]),
        "together (PyTorch pads)": (lambda: encoder(tokens), lambda: with_pytorch(model, batch)),
    }
    for name, (ours, theirs) in races.items():
        print(f"  {name:24} kernelgen {milliseconds(ours):6.1f} ms   PyTorch {milliseconds(theirs):6.1f} ms")
    return int(not difference <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
