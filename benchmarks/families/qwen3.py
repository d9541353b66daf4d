"""The Qwen3 and Qwen3-VL text encoders, which several families share."""

from typing import Any, Literal

import transformers

Size = Literal["4B", "8B"]
_COMMON = {
    "vocab_size": 151936, "num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
}  # fmt: skip
_TEXT: dict[Size, dict[str, Any]] = {
    "4B": {"hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True, **_COMMON},
    "8B": {"hidden_size": 4096, "intermediate_size": 12288, "tie_word_embeddings": False, **_COMMON},
}
_VISION = {
    "4B": {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "deepstack_visual_indexes": [5, 11, 17]},
    "8B": {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "deepstack_visual_indexes": [8, 16, 24]},
}
_VISION_ROPE = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}


def qwen3_config(size: Size) -> Any:
    return transformers.Qwen3Config(rope_parameters={"rope_type": "default", "rope_theta": 1e6}, **_TEXT[size])


def qwen3_vl_config(size: Size) -> Any:
    text = _TEXT[size]
    return transformers.Qwen3VLConfig(
        text_config={**text, "rope_parameters": _VISION_ROPE},
        vision_config={**_VISION[size], "out_hidden_size": text["hidden_size"]},
        tie_word_embeddings=text["tie_word_embeddings"],
    )
