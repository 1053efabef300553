"""Generate text with SmolLM2-135M-Instruct on 8- and 4-bit weights, beside PyTorch.

Speed is that of greedy decoding after the first token. For agreement, each model reads the answer of PyTorch's f32
model a token at a time: how often would it choose the same next token, and what is its mean KL divergence from f32?
"""

import itertools
import time
import warnings
from collections.abc import Callable, Iterator, Sequence

import hub
import numpy as np
import torch
from llama import GROUPS, Decoder
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from kernelgen_client import Client, set_num_threads

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Explain in detail why the sky is blue and why sunsets are red."


class PyTorchDecoder:
    """It is used like `Decoder`. s8 is PyTorch's dynamic quantisation, with a scale for each channel."""

    def __init__(self, folder, dtype: str) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16" if dtype == "bf16" else "float32")
        if dtype == "s8":
            with warnings.catch_warnings(action="ignore"):  # of its move to the torchao package
                layers = {torch.nn.Linear: torch.ao.quantization.per_channel_dynamic_qconfig}
                torch.ao.quantization.quantize_dynamic(self.model, layers, inplace=True)

    def start(self, capacity: int) -> Callable[[Sequence[int]], np.ndarray]:
        cache = DynamicCache()

        @torch.inference_mode()
        def append(tokens: Sequence[int]) -> np.ndarray:
            return self.model(torch.tensor([tokens]), cache=cache, logits_to_keep=1).logits[0, 0].float().numpy()

        return append


def read_along(decoder, prompt: Sequence[int], answer: Sequence[int]) -> np.ndarray:
    """The logits after the prompt and after each token of the answer."""
    append = decoder.start(len(prompt) + len(answer))
    return np.stack([append(prompt), *(append([token]) for token in answer)])


def generate(decoder, prompt: Sequence[int], count: int) -> tuple[list[int], float, float]:
    """The likeliest tokens, the seconds to the first, and the tokens a second after it."""
    read_along(decoder, prompt, prompt[:1])  # warm up
    append, start = decoder.start(len(prompt) + count), time.perf_counter()
    tokens = [int(append(prompt).argmax())]
    first = time.perf_counter()
    while len(tokens) < count:
        tokens.append(int(append(tokens[-1:]).argmax()))
    return tokens, first - start, (count - 1) / (time.perf_counter() - first)


def agreement(logits: np.ndarray, reference: np.ndarray) -> tuple[float, float]:
    log_p, log_q = (torch.from_numpy(x).double().log_softmax(-1) for x in (reference, logits))
    divergence = (log_p.exp() * (log_p - log_q)).sum(-1).mean()
    return float(np.mean(logits.argmax(-1) == reference.argmax(-1))), float(divergence)


def main() -> None:
    parser = hub.options(__doc__, MODEL)
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=64, help="how many to generate (%(default)s)")
    parser.add_argument("--weights", nargs="+", choices=["f32", *GROUPS], default=["s8", "u4"], help="kernelgen's")
    parser.add_argument("--pytorch", nargs="*", choices=["bf16", "s8"], default=["bf16", "s8"], help="besides f32")
    options = parser.parse_args()
    if options.tokens < 2:
        parser.error("--tokens must be at least 2")
    set_num_threads(options.threads)
    torch.set_num_threads(options.threads)
    folder = hub.folder(options.model)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": options.prompt}]
    prompt = tokenizer.encode(tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))

    def decoders() -> Iterator[tuple[str, Decoder | PyTorchDecoder]]:
        for dtype in ["f32", *options.pytorch]:
            yield f"PyTorch {dtype}", PyTorchDecoder(folder, dtype)
        for dtype in options.weights:
            with Client(options.url) as client:
                decoder = Decoder(client, *hub.read(folder), dtype)
            print(f"{decoder.kernel_count} kernels for {decoder.head.target}, all fetched before the first token")
            yield f"kernelgen {dtype}", decoder

    rows, text, reference = [], None, None
    for name, decoder in decoders():
        tokens, first, speed = generate(decoder, prompt, options.tokens)
        answer = list(itertools.takewhile(lambda token: token != tokenizer.eos_token_id, tokens))
        print(f"{name}: {tokenizer.decode(answer)}\n", flush=True)
        text = text or tokens[: len(answer) + 1]
        logits = read_along(decoder, prompt, text[:-1])
        reference = logits if reference is None else reference
        same, divergence = agreement(logits, reference)
        rows.append(f"{name:18}{1e3 * first:11.0f} ms{speed:10.1f}{same:12.1%}{divergence:9.4f}")
    print(f"{len(prompt)} tokens of prompt, {options.tokens} generated, {options.threads} threads")
    print(f"{'':18}{'first token':>14}{'tokens/s':>10}{'same token':>12}{'KL':>9}", *rows, sep="\n")


if __name__ == "__main__":
    main()
