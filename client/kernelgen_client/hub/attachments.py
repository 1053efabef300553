"""The tokenizer, the chat template and the settings, in forms that need no Transformers to read."""

import io
import json

import numpy as np
import transformers
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from kernelgen_client.errors import ConfigError
from kernelgen_client.hub.checkpoint import Checkpoint

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json")
_FEATURE_FILES = ("preprocessor_config.json", "processor_config.json")


def attachments_of(checkpoint: Checkpoint) -> dict[str, bytes]:
    """Each is named as Transformers names such a file."""
    with checkpoint.reading("its generation settings"):
        if checkpoint.file("generation_config.json"):
            generation = transformers.GenerationConfig.from_pretrained(checkpoint.place)
        else:
            generation = transformers.GenerationConfig.from_model_config(checkpoint.config)
        if isinstance(
            language := getattr(generation, "language", None), str
        ):  # a fine-tuned Whisper's, such as "hindi"
            generation.language = TO_LANGUAGE_CODE.get(language.lower(), language)
        files = {
            "config.json": checkpoint.config.to_json_string(use_diff=False).encode(),
            "generation_config.json": generation.to_json_string().encode(),
        }
    if any(map(checkpoint.file, _TOKENIZER_FILES)):
        with checkpoint.reading("its tokenizer"):
            files |= _of_tokenizer(checkpoint)
    if checkpoint.model.main_input_name != "input_ids" and any(map(checkpoint.file, _FEATURE_FILES)):
        with checkpoint.reading("its feature extractor"):
            files |= _of_features(checkpoint)
    return files


def _of_tokenizer(checkpoint: Checkpoint) -> dict[str, bytes]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.place, trust_remote_code=False)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ConfigError(
            f"{checkpoint.place}: its {type(tokenizer).__name__} has no form for the `tokenizers` library. "
            "Compile a copy of the folder without the tokenizer's files, and tokenize in your own code"
        )
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    texts = {"tokenizer.json": backend.to_str(), "special_tokens_map.json": json.dumps(tokenizer.special_tokens_map)}
    template = tokenizer.chat_template
    if isinstance(template, dict):
        template = template.get("default")
    if template:
        texts["chat_template.jinja"] = template
    return {name: text.encode() for name, text in texts.items()}


def _of_features(checkpoint: Checkpoint) -> dict[str, bytes]:
    extractor = transformers.AutoFeatureExtractor.from_pretrained(checkpoint.place, trust_remote_code=False)
    files = {"preprocessor_config.json": extractor.to_json_string().encode()}
    if hasattr(extractor, "mel_filters"):
        filters = io.BytesIO()
        np.save(filters, np.asarray(extractor.mel_filters, np.float32))
        files["mel_filters.npy"] = filters.getvalue()
    return files
