"""How many tokens a model takes."""

from typing import Any


def fix_rotary_angles(model: Any) -> int | None:
    """Returns the length up to which the rotary frequencies stay as they are, if they ever change, and fixes them.

    Two kinds of scaling change them when a text grows past that length, and the cached keys then no longer fit.
    """
    limits = []
    for module in model.modules():
        kinds = getattr(module, "rope_type", {})
        for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
            if kind == "longrope":
                parameters = module.config.rope_parameters
                limits.append(parameters.get(layer_type, parameters)["original_max_position_embeddings"])
            elif kind == "dynamic":
                limits.append(module.original_max_seq_len)
            else:
                continue
            module.rope_type = module.rope_type | {layer_type: "default"} if layer_type else "default"
    return min(limits, default=None)


def context_length(config: Any) -> int | None:
    """The most tokens for which the decoder was made."""
    text = config.get_text_config()
    length: int | None = getattr(text, "max_target_positions", None) or getattr(text, "max_position_embeddings", None)
    return length
