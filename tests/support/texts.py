"""Small tokenizers of the two usual kinds. Their first tokens are <pad>, <s> and </s>."""

from support import needs

SPECIAL = ["<pad>", "<s>", "</s>"]


def _numbered(tokens):
    return {token: number for number, token in enumerate([*SPECIAL, *tokens])}


def byte_tokenizer():
    """As GPT-2's. One of its tokens is a letter and the first byte of the next."""
    library = needs.module("tokenizers")
    tokens = [*sorted(library.pre_tokenizers.ByteLevel.alphabet()), "aÃ"]
    tokenizer = library.Tokenizer(library.models.BPE(_numbered(tokens), [("a", "Ã")]))
    tokenizer.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = library.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def piece_tokenizer():
    """As Llama 2's, which falls back to bytes, and drops a text's first space."""
    library = needs.module("tokenizers")
    decoders = library.decoders
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    tokenizer = library.Tokenizer(library.models.BPE(_numbered(tokens), [("▁", "a")], byte_fallback=True))
    tokenizer.pre_tokenizer = library.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer
