"""Chat with SmolLM2-135M-Instruct. Give the questions as arguments, or else type them, and end with Ctrl-D."""

import argparse
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import llama
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from kernelgen_client import ArgumentError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "<|im_start|>system\nYou are a helpful assistant."
TURN = "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
END = "<|im_end|>"


def answer(stream, tokenizer: Tokenizer, prompt: str, most: int) -> Iterator[str]:
    """Decode greedily, and yield each token's text. The stream caches the chat so far, so `prompt` is the new part."""
    text = DecodeStream()
    (logits,) = stream.run(["logits"], {"input_ids": [tokenizer.encode(prompt).ids]})
    for _ in range(most):
        token = int(logits.argmax())
        if token == tokenizer.token_to_id(END):
            return
        yield text.step(tokenizer, token) or ""
        (logits,) = stream.run(["logits"], {"input_ids": [[token]]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="*")
    parser.add_argument("--model", default=MODEL, help="a Llama that chats in ChatML: its name on the hub, or a folder")
    parser.add_argument("--weights", default="s8", help="s8 (the default), u4 or bf16")
    parser.add_argument("--tokens", type=int, default=256, help="the most in an answer (%(default)s)")
    options = parser.parse_args()
    folder = Path(options.model)
    if not folder.is_dir():
        for name in ("config.json", "tokenizer.json", "model.safetensors"):
            folder = Path(hf_hub_download(options.model, name)).parent
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    stream = llama.load(folder, weights=options.weights).stream()
    print("Ready.", file=sys.stderr)
    for question in options.questions or sys.stdin:
        prompt = TURN.format(question.strip())
        if stream.length == 0:
            prompt = SYSTEM + prompt
        times = []
        try:
            for piece in answer(stream, tokenizer, prompt, options.tokens):
                times.append(time.perf_counter())
                print(piece, end="", flush=True)
        except ArgumentError as error:
            print(f"\n{error}; the chat starts again", file=sys.stderr)
            stream.reset()
        print(flush=True)
        if len(times) > 1:
            print(f"({(len(times) - 1) / (times[-1] - times[0]):.0f} tokens a second)", file=sys.stderr)


if __name__ == "__main__":
    main()
