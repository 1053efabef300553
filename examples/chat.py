"""Chat with a model that `kernelgen compile` has written. Give questions as arguments, or type them until Ctrl-D."""

import argparse
import sys

from kernelgen_client import KernelgenError
from kernelgen_client.generation import PromptCache, TextGenerator


def chat(options: argparse.Namespace) -> None:
    model = TextGenerator(options.model, temperature=options.temperature, max_new_tokens=options.tokens)
    cache = PromptCache()  # so that a question costs only its own tokens
    messages = []
    for question in options.questions or sys.stdin:
        messages.append({"role": "user", "content": question.strip()})
        answer = ""
        for piece in model.stream(messages, reuse=cache):
            answer += piece
            print(piece, end="", flush=True)
        print()
        messages.append({"role": "assistant", "content": answer})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a .kgm file, or an ONNX decoder with its tokenizer beside it")
    parser.add_argument("questions", nargs="*")
    parser.add_argument("--temperature", type=float, default=0, help="0, the default, takes the likeliest tokens")
    parser.add_argument("--tokens", type=int, default=256, help="the most in an answer (%(default)s)")
    try:
        chat(parser.parse_intermixed_args())
    except (KernelgenError, OSError) as error:
        sys.exit(str(error))
