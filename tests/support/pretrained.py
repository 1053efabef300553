"""Tiny seeded Transformers models, saved as people save them."""

from support import needs

VOCABULARY = 96
WINDOW = 4
_SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = _SMALL | {"num_key_value_heads": 2}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 16}
_WINDOWED = {"head_dim": 16, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_BOTH = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
_BOTH |= {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2}

# By a test's name for it, a model's type and settings.
DECODERS = {
    "llama": (
        "llama",
        _GROUPED | {"attention_bias": True, "mlp_bias": True, "rope_parameters": _LLAMA3 | _SCALED},
    ),
    "llama with yarn": ("llama", _GROUPED | {"rope_parameters": _SCALED | {"rope_type": "yarn"}}),
    "qwen2": ("qwen2", _GROUPED | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", _GROUPED | {"head_dim": 16}),
    "gemma2": ("gemma2", _GROUPED | _WINDOWED | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", _GROUPED | _WINDOWED),
    "phi": ("phi", _SMALL),
    "phi3": ("phi3", _GROUPED | {"sliding_window": WINDOW}),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 32}),
    "gptj": ("gptj", {"n_embd": 32, "n_layer": 1, "n_head": 4, "rotary_dim": 4}),
    "bloom": ("bloom", {"hidden_size": 32, "n_layer": 1, "n_head": 4}),  # these two have their own attention
    "gpt_neo": (
        "gpt_neo",
        _SMALL
        | {
            "num_layers": 2,
            "attention_types": [[["global", "local"], 1]],
            "window_size": WINDOW,
            "max_position_embeddings": 32,
        },
    ),
}
TRANSLATORS = {
    "t5": ("t5", {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 2}),
    "whisper": ("whisper", _BOTH | {"num_mel_bins": 8, "max_source_positions": 20, "max_target_positions": 32}),
    "bart": ("bart", _BOTH),
}


def tiny(kind, settings):
    """Every parameter is random, so that a bias or a gain that is ignored shows."""
    torch = needs.module("torch")
    transformers = needs.module("transformers")
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, **tokens | settings)
    maker = transformers.AutoModelForCausalLM
    if config.is_encoder_decoder:
        config.decoder_start_token_id = 1
        maker = transformers.AutoModelForSpeechSeq2Seq if kind == "whisper" else transformers.AutoModelForSeq2SeqLM
    torch.manual_seed(0)
    model = maker.from_config(config, attn_implementation="eager").eval()
    for parameter in model.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    return model
