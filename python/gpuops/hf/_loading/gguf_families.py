"""The settings of the families whose GGUF files transformers misreads."""

from collections.abc import Callable
from typing import Any

from transformers.integrations.ggml import GGUF_CONFIG_MAPPING

from gpuops.hf._loading.gguf_file import GgufFile, shape_of, values_of

Settings = dict[str, Any]


def plain_settings(file: GgufFile, model_type: str) -> Settings:
    """Those that transformers only renames."""
    names: Any = GGUF_CONFIG_MAPPING
    found = {own: file.setting(key) for key, own in names[model_type].items()}
    found |= {own: file.value(f"tokenizer.{key}") for key, own in names["tokenizer"].items()}
    found |= {
        "model_type": model_type,
        "vocab_size": shape_of(file.tensors["token_embd.weight"])[0],
    }
    return {key: value for key, value in found.items() if key and value is not None}


def gemma4(file: GgufFile) -> Settings:
    slides = file.setting("attention.sliding_window_pattern")
    sliding, full = slides.index(True), slides.index(False)
    heads, widths = (
        value if isinstance(value := file.setting(key), list) else [value] * len(slides)
        for key in ("attention.head_count_kv", "feed_forward_length")
    )
    settings = plain_settings(file, "gemma4")
    divisors = values_of(file.tensors["rope_freqs.weight"])
    return settings | {
        "model_type": "gemma4_text",
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "head_dim": file.setting("attention.key_length_swa"),
        "num_key_value_heads": heads[sliding],
        "num_global_key_value_heads": heads[full],
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in file.tensors,
        "num_kv_shared_layers": file.setting("attention.shared_kv_layers") or 0,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] > widths[0],
        "hidden_size_per_layer_input": file.setting("embedding_length_per_layer_input") or 0,
        "vocab_size_per_layer_input": settings["vocab_size"],
        "enable_moe_block": bool(file.setting("expert_count")),
        "num_experts": file.setting("expert_count"),
        "top_k_experts": file.setting("expert_used_count"),
        "final_logit_softcapping": file.setting("final_logit_softcapping"),
        "rope_parameters": {
            "sliding_attention": {
                "rope_type": "default",
                "rope_theta": file.setting("rope.freq_base_swa") or 1e4,
            },
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": file.setting("rope.freq_base"),
                "partial_rotary_factor": int((divisors == 1).sum()) / len(divisors),
            },
        },
    }


def t5(file: GgufFile) -> Settings:
    is_umt5 = "enc.blk.1.attn_rel_b.weight" in file.tensors
    settings = plain_settings(file, "umt5" if is_umt5 else "t5")
    is_gated = "enc.blk.0.ffn_gate.weight" in file.tensors
    settings |= {
        "feed_forward_proj": "gated-gelu" if is_gated else "relu",
        "num_decoder_layers": file.setting("decoder_block_count"),
    }
    if file.architecture == "t5encoder":
        settings["architectures"] = ["UMT5EncoderModel" if is_umt5 else "T5EncoderModel"]
    return settings


FAMILIES: dict[str, Callable[[GgufFile], Settings]] = {
    "gemma4": gemma4,
    "gpt-oss": lambda file: plain_settings(file, "gpt_oss"),
    "t5": t5,
    "t5encoder": t5,
}
