"""Adds to transformers' config of a GGUF file what it leaves out, and llama.cpp heeds."""

from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig

from gpuops.hf._loading.gguf_families import FAMILIES
from gpuops.hf._loading.gguf_file import GgufFile, values_of
from gpuops.hf._loading.weights import CheckpointError

ROTARY_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
SIZES = {
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "attention.layer_norm_rms_epsilon": "norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
}
# llama.cpp knows by their depth the Gemmas that scale their scores by another size than a head's.
GEMMAS_OF_27B = {("gemma2", 46), ("gemma3", 62)}


def check_mappable(file: GgufFile) -> None:
    """No config helps with these."""
    is_mixtral = file.architecture == "llama" and file.setting("expert_count")
    is_falcon = file.architecture == "falcon"
    if is_mixtral or (is_falcon and file.setting("attention.head_count_kv") != 1):
        kind = "Mixtral" if is_mixtral else "a Falcon with several heads of keys"
        raise CheckpointError(
            f"transformers cannot map the GGUF of {kind}; use a safetensors checkpoint"
        )


def settings_of(file: GgufFile, name: Any, hub_options: dict[str, Any]) -> dict[str, Any]:
    try:
        if file.architecture in FAMILIES:
            return FAMILIES[file.architecture](file)
        return PreTrainedConfig.get_config_dict(name, gguf_file=file.name, **hub_options)[0]
    except (ValueError, KeyError) as error:
        raise CheckpointError(
            f"transformers cannot make a config of this {file.architecture} file ({error!r}); "
            "upgrade transformers, or use a safetensors checkpoint"
        ) from None


def config_of(file: GgufFile, name: Any, hub_options: dict[str, Any]) -> Any:
    settings = settings_of(file, name, hub_options)
    settings["tie_word_embeddings"] = "output.weight" not in file.tensors
    config = AutoConfig.for_model(**settings)
    add_sizes(config, file)
    if getattr(config, "rope_parameters", None) and file.architecture != "gemma4":
        add_rotation(config, file)
    return config


def add_sizes(config: Any, file: GgufFile) -> None:
    for key, name in SIZES.items():
        if file.setting(key) and hasattr(config, name):
            setattr(config, name, file.setting(key))
    if file.architecture in ("llama", "qwen3", "gpt-oss", "nemotron"):
        usual = config.hidden_size // config.num_attention_heads
        config.head_dim = file.setting("attention.key_length") or usual
    if file.architecture in ("llama", "phi3", "gpt-oss") and hasattr(config, "sliding_window"):
        config.sliding_window = file.setting("attention.sliding_window") or None
    if file.architecture in ("gemma2", "gemma3"):
        is_27b = (file.architecture, config.num_hidden_layers) in GEMMAS_OF_27B
        by_width = config.hidden_size // config.num_attention_heads
        config.query_pre_attn_scalar = by_width if is_27b else config.head_dim
        for name in "attn_logit_softcapping", "final_logit_softcapping":
            setattr(config, name, file.setting(name) or getattr(config, name))


def add_rotation(config: Any, file: GgufFile) -> None:
    """Where layers differ, the file's settings are those of the layers that see everything."""
    rotation = config.rope_parameters.get("full_attention", config.rope_parameters)
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rotation["rope_theta"] = file.setting("rope.freq_base") or rotation["rope_theta"]
    rotated = file.setting("rope.dimension_count")
    if rotated and (rotated != head or "partial_rotary_factor" in rotation):
        rotation["partial_rotary_factor"] = rotated / head
    divisors, long, short = (
        values_of(file.tensors[name]).tolist() if name in file.tensors else None
        for name in ROTARY_TENSORS
    )
    kind, factor = file.setting("rope.scaling.type"), file.setting("rope.scaling.factor")
    original = file.setting("rope.scaling.original_context_length")
    if divisors:
        rotation |= {"rope_type": "llama3", "factor": max(divisors), "low_freq_factor": 1.0}
        rotation |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    elif long:
        rotation |= {"rope_type": "longrope", "long_factor": long, "short_factor": short}
        config.original_max_position_embeddings = original
        rotation["original_max_position_embeddings"] = original
    elif kind == "yarn":
        original = original or config.max_position_embeddings
        rotation |= {
            "rope_type": kind,
            "factor": factor,
            "original_max_position_embeddings": original,
        }
    elif factor and kind in (None, "linear"):
        rotation |= {"rope_type": "linear", "factor": factor}
    elif kind not in (None, "none"):
        raise CheckpointError(
            f"gpuops lacks GGUF's {kind} rotary scaling; use a safetensors checkpoint"
        )


def check_frequencies(blank: Any, file: GgufFile) -> None:
    """The file holds divisors, for which the config has a formula."""
    if ROTARY_TENSORS[0] not in file.tensors:
        return
    divisors = values_of(file.tensors[ROTARY_TENSORS[0]])
    wanted = (
        file.setting("rope.freq_base") ** -(torch.arange(len(divisors)) / len(divisors)) / divisors
    )
    rotaries = (type(each) for each in blank.modules() if "RotaryEmbedding" in type(each).__name__)
    tables = [table for kind in rotaries for table in kind(blank.config).buffers()]
    if not any(
        t.shape == wanted.shape and t.allclose(wanted, rtol=1e-4, atol=1e-20) for t in tables
    ):
        raise CheckpointError(
            "the file's rope_freqs.weight fits no rotary scaling that gpuops can tell from it; "
            "pass the model's own config as config="
        )
