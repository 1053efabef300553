"""A model's tokenizer, chat template and settings: from its compiled file, or from the folder of an ONNX decoder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelgen_client.errors import ConfigError

EXTRA = "needs the `generation` extra: pip install 'kernelgen-client[generation]'"
_NAMES = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja",
    "generation_config.json", "genai_config.json", "config.json",
)  # fmt: skip
_TOKEN_SETTINGS = ("bos_token_id", "eos_token_id", "decoder_start_token_id")


def files_in(folder: Path) -> dict[str, bytes]:
    if not folder.is_dir():
        raise ConfigError(f"folder: {folder} is not a folder")
    return {name: (folder / name).read_bytes() for name in _NAMES if (folder / name).is_file()}


def files_beside(model: Path) -> dict[str, bytes]:
    """Repositories on the hub keep their ONNX files in a folder `onnx`, below the tokenizer."""
    folder = model.absolute().parent
    above = files_in(folder.parent) if folder.name == "onnx" else {}
    return above | files_in(folder)


class ModelAssets:
    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = files

    def json(self, name: str) -> dict[str, Any]:
        """The fields of that file, or none if it is missing."""
        try:
            fields = json.loads(self.files.get(name, b"{}"))
        except ValueError as error:
            raise ConfigError(f"{name} is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise ConfigError(f"{name} is not a JSON object")
        return fields

    def tokenizer(self) -> Any:
        if "tokenizer.json" not in self.files:
            return None
        try:
            from tokenizers import Tokenizer
        except ModuleNotFoundError:
            raise ConfigError(f"reading the model's tokenizer {EXTRA}") from None
        try:
            tokenizer = Tokenizer.from_buffer(self.files["tokenizer.json"].removeprefix(b"\xef\xbb\xbf"))
        except ValueError as error:
            raise ConfigError(f"tokenizer.json cannot be read: {error}") from None
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    def special_tokens(self) -> dict[str, str]:
        """Texts by their roles, such as `eos_token`. Files give each as a text, or as an object with its `content`."""
        fields = self.json("tokenizer_config.json") | self.json("special_tokens_map.json")
        texts = {name: x.get("content") if isinstance(x, dict) else x for name, x in fields.items()}
        return {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)}

    def chat_template(self) -> str | None:
        if "chat_template.jinja" in self.files:
            return self.files["chat_template.jinja"].decode("utf-8-sig", "replace")
        template = self.json("tokenizer_config.json").get("chat_template")
        if isinstance(template, list):
            template = next((each["template"] for each in template if each["name"] == "default"), None)
        return template if isinstance(template, str) else None

    def settings(self, tokenizer: Any) -> dict[str, Any]:
        if "generation_config.json" in self.files:
            return self.json("generation_config.json")
        genai = self.json("genai_config.json")
        config = self.json("config.json") | genai.get("model", {})
        settings = {name: config[name] for name in _TOKEN_SETTINGS if config.get(name) is not None}
        end = self.special_tokens().get("eos_token")
        if tokenizer and end:
            settings.setdefault("eos_token_id", tokenizer.token_to_id(end))
        return settings | dict(genai.get("search", {}))

    def context_length(self) -> int | None:
        config = self.json("config.json")
        stated = self.json("genai_config.json").get("model", {}).get("context_length")
        length = stated or config.get("max_position_embeddings") or config.get("n_positions")
        return length if isinstance(length, int) and not config.get("is_encoder_decoder") else None
