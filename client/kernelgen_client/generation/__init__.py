"""Generates text with a decoder or an encoder-decoder, without PyTorch. docs/generation.md is the manual.

`generator` turns a prompt into a *job*: a coroutine that yields calls of the model, and is sent their logits. `batch`
runs the calls of many jobs together. `search` and `beams` are the jobs for text, and `speech` those for audio.
"""

from kernelgen_client.generation.batch import Batch
from kernelgen_client.generation.completion import Completion, Hypothesis, TimedText
from kernelgen_client.generation.generator import PromptCache, TextGenerator

__all__ = ["Batch", "Completion", "Hypothesis", "PromptCache", "TextGenerator", "TimedText"]
