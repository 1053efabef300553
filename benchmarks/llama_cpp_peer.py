"""llama.cpp as a peer: its own Q4_0 conversion of a Llama, and several conversations in one of its contexts."""

import ctypes
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import ml_dtypes  # noqa: F401 - teaches NumPy the bfloat16 that safetensors asks it for
import numpy as np
from safetensors import safe_open

from benchmarks.record import Unavailable
from kernelgen_client.calling.arguments import Array

_BATCH = 512  # llama.cpp's default for the tokens of one pass


def write_gguf(settings: dict[str, Any], tensors: Iterable[tuple[str, Array, str]], file: Path) -> None:
    """`settings` is a Llama's config. Each tensor comes with llama.cpp's names for it and for its type."""
    width = settings["hidden_size"]
    heads = settings["num_attention_heads"]
    sizes = {
        "context_length": settings["max_position_embeddings"], "embedding_length": width,
        "block_count": settings["num_hidden_layers"], "feed_forward_length": settings["intermediate_size"],
        "attention.head_count": heads, "attention.head_count_kv": settings["num_key_value_heads"],
        "rope.dimension_count": width // heads, "vocab_size": settings["vocab_size"],
    }  # fmt: skip
    writer = gguf.GGUFWriter(file, "llama")
    for name, size in sizes.items():
        writer.add_uint32(f"llama.{name}", size)
    writer.add_layer_norm_rms_eps(settings["rms_norm_eps"])
    writer.add_rope_freq_base(settings["rope_theta"])
    writer.add_tokenizer_model("no_vocab")
    for name, content, kind in tensors:
        writer.add_tensor(name, content, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors_of(folder: Path, settings: dict[str, Any]) -> Iterator[tuple[str, Array, str]]:
    """llama.cpp rotates neighbouring pairs, and Transformers the two halves of a head, so Q's and K's rows move."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, settings["num_hidden_layers"])
    half = settings["hidden_size"] // settings["num_attention_heads"] // 2
    with safe_open(folder / "model.safetensors", "numpy") as file:
        for name in file.keys():  # noqa: SIM118  (it is no dict)
            tensor = file.get_tensor(name)
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                tensor = tensor.reshape(-1, 2, half, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
            new_name = names.get_name(name, try_suffixes=(".weight",))
            if tensor.ndim == 2 and tensor.dtype.name == "bfloat16":
                yield new_name, tensor.view(np.uint8), "BF16"
            else:
                yield new_name, tensor.astype(np.float32), "F32"


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _silence(*_: object) -> None:
    pass


def convert(folder: Path, file: Path) -> None:
    """Writes the checkpoint's weights unchanged, and has llama.cpp quantise them as `llama-quantize Q4_0` does."""
    llama_cpp.llama_log_set(_silence, None)
    settings = json.loads((folder / "config.json").read_bytes())
    exact = file.with_suffix(".exact")
    write_gguf(settings, _tensors_of(folder, settings), exact)
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    has_failed = llama_cpp.llama_model_quantize(bytes(exact), bytes(file), ctypes.byref(options))
    exact.unlink()
    if has_failed:
        raise Unavailable(f"llama.cpp cannot quantise {folder}")


def load(file: Path) -> Any:
    llama_cpp.llama_log_set(_silence, None)
    llama_cpp.llama_backend_init()
    return llama_cpp.llama_model_load_from_file(bytes(file), llama_cpp.llama_model_default_params())


class LlamaConversations:
    """They have its default cache, which is f16."""

    def __init__(self, model: Any, count: int, longest: int, threads: int, flash: bool) -> None:
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = count * longest
        options.n_seq_max = count
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash)
        self._context = llama_cpp.llama_init_from_model(model, options)
        self._batch = llama_cpp.llama_batch_init(_BATCH, 0, 1)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self._lengths = [0] * count

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)

    def truncate(self, length: int) -> None:
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), -1, length, -1)
        self._lengths = [length] * len(self._lengths)

    def append(self, texts: Sequence[Array], kept: int = 1) -> Array:
        """Appends to each conversation. Returns the logits of each one's last `kept` tokens, as rows."""
        entries = []
        for number, text in enumerate(texts):
            start = self._lengths[number]
            entries += [(number, start + i, x, i >= len(text) - kept) for i, x in enumerate(text.tolist())]
            self._lengths[number] += len(text)
        passes = [self._decode(entries[start : start + _BATCH]) for start in range(0, len(entries), _BATCH)]
        return np.concatenate(passes)

    def _decode(self, entries: Sequence[tuple[int, int, int, bool]]) -> Array:
        batch = self._batch
        batch.n_tokens = len(entries)
        for row, (number, position, token, is_kept) in enumerate(entries):
            batch.token[row] = token
            batch.pos[row] = position
            batch.n_seq_id[row] = 1
            batch.seq_id[row][0] = number
            batch.logits[row] = is_kept
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama_decode has failed")
        rows = [
            np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, row), [self._vocabulary])
            for row, entry in enumerate(entries)
            if entry[3]
        ]
        return np.array(rows, np.float32).reshape(-1, self._vocabulary)
