"""Writes a transformers model as llama.cpp's converter would, for benchmarks and tests."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy
import torch
from torch import Tensor

Kind = gguf.GGMLQuantizationType
# Takes a matrix's name and values, which may be on the meta device. Gives its data and their type.
Encoder = Callable[[str, Tensor], tuple[Any, Kind]]

ARCHITECTURES = {
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
    "gpt_oss": "gpt-oss",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
}
SETTINGS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "vocab_size": "vocab_size",
    "feed_forward_length": "intermediate_size d_ff",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_feed_forward_length": "moe_intermediate_size intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_count": "num_experts num_local_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads num_kv_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
# Where a block has its float16 scales, and a size for them that gives weights near 0.02.
HALVES = {
    "Q4_0": ([0], 4e-3),
    "Q4_1": ([0, 2], 2e-3),
    "Q5_0": ([0], 2e-3),
    "Q5_1": ([0, 2], 1e-3),
    "Q8_0": ([0], 3e-4),
    "Q2_K": ([80, 82], 1e-3),
    "Q3_K": ([108], 4e-4),
    "Q4_K": ([0, 2], 6e-5),
    "Q5_K": ([0, 2], 3e-5),
    "Q6_K": ([208], 1.5e-5),
    "IQ4_NL": ([0], 3e-4),
    "IQ4_XS": ([0], 1.5e-5),
    "IQ2_XXS": ([0], 4e-4),
}


def drawn_blocks(kind: Kind, shape: list[int]) -> Any:
    """Random weights that no quantizer has made. A large matrix repeats its rows."""
    block, size = gguf.GGML_QUANT_SIZES[kind]
    rows, random = (
        int(numpy.prod(shape[:-1])),
        numpy.random.default_rng(int(torch.randint(1 << 30, ()))),
    )
    blocks = random.integers(
        256, size=(min(rows, 1021), shape[-1] // block, size), dtype=numpy.uint8
    )
    if kind == Kind.MXFP4:
        blocks[..., 0] = 119 + blocks[..., 0] % 2
    else:
        places, scale = HALVES[kind.name]
        signs = random.choice([-1, 1], size=(*blocks.shape[:2], 1))
        for place in places:
            halves = scale * signs * random.uniform(0.5, 1.5, signs.shape)
            blocks[..., place : place + 2] = halves.astype(numpy.float16).view(numpy.uint8)
    return blocks[numpy.arange(rows) % len(blocks)].reshape(*shape[:-1], -1)


def as_floats(name: str, values: Tensor) -> tuple[Any, Kind]:
    return values.float().contiguous().numpy(), Kind.F32


def settings_of(model: Any) -> dict[str, Any]:
    is_gemma4 = model.config.model_type == "gemma4_text"
    config = model.config.per_layer_config[-1] if is_gemma4 else model.config
    values = {
        key: [getattr(config, name, None) for name in names.split()]
        for key, names in SETTINGS.items()
    }
    settings = {key: next(filter(None, found)) for key, found in values.items() if any(found)}
    settings.setdefault("feed_forward_length", 4 * config.hidden_size)
    if rotation := getattr(config, "rope_parameters", None):
        rotation = rotation.get("full_attention", rotation)
        head = settings.get(
            "attention.key_length", config.hidden_size // config.num_attention_heads
        )
        settings["rope.freq_base"] = float(rotation["rope_theta"])
        settings["rope.dimension_count"] = int(head * rotation.get("partial_rotary_factor", 1))
        if rotation["rope_type"] in ("linear", "yarn"):
            settings |= {
                "rope.scaling.type": rotation["rope_type"],
                "rope.scaling.factor": rotation["factor"],
            }
        if original := rotation.get("original_max_position_embeddings"):
            settings["rope.scaling.original_context_length"] = original
    if "ssm.group_count" in settings:
        settings["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        settings["full_attention_interval"] = config.layer_types.index("full_attention") + 1
        settings["rope.dimension_sections"] = [*config.rope_parameters["mrope_section"], 0]
    return settings | settings_of_gemma4(model) if is_gemma4 else settings


def settings_of_gemma4(model: Any) -> dict[str, Any]:
    configs, layers = model.config.per_layer_config, model.model.layers
    return {
        "attention.sliding_window_pattern": [each.self_attn.is_sliding for each in layers],
        "attention.head_count_kv": [configs[i].num_key_value_heads for i in range(len(layers))],
        "feed_forward_length": [each.mlp.intermediate_size for each in layers],
        "attention.key_length_swa": configs[0].head_dim,
        "attention.value_length_swa": configs[0].head_dim,
        "rope.dimension_count_swa": configs[0].head_dim,
        "rope.dimension_count": configs[-1].head_dim,
    }


def regrouped(values: Tensor, dim: int, *sizes: int) -> Tensor:
    """Swaps the last two factors of a dimension that has these, or the first two if it has two."""
    first = dim + len(sizes) - 2
    parts = values.unflatten(dim, sizes if -1 in sizes else (*sizes, -1))
    return parts.transpose(first, first + 1).reshape(values.shape)


def of_delta_rule(name: str, values: Tensor, config: Any) -> Tensor:
    """The values' heads that share a key lie apart."""
    heads = (
        config.linear_num_key_heads,
        config.linear_num_value_heads // config.linear_num_key_heads,
    )
    if "norm" in name:
        return values
    if "out_proj" in name:
        return regrouped(values, 1, *heads)
    keys = 2 * heads[0] * config.linear_key_head_dim if re.search("qkv|conv1d", name) else 0
    values = torch.cat([values[:keys], regrouped(values[keys:], 0, *heads)]).squeeze()
    return -values.exp() if "A_log" in name else values


def tensors_of(model: Any, architecture: str) -> Iterator[tuple[str, Tensor]]:
    config = model.config
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    scalars = [each for each in model.named_buffers() if each[0].endswith("layer_scalar")]
    for key, parameter in [*model.named_parameters(), *scalars]:
        values = parameter.detach()
        if found := re.search(r"(\d+)\.router\.(per_expert_)?scale", key):
            yield f"blk.{found[1]}.ffn_{'down_exps' if found[2] else 'gate_inp'}.scale", values
            continue
        if found := re.search(r"(\d+)(?:\.mlp)?\.experts\.(gate_up|down)_proj(_bias)?", key):
            module = model.get_submodule(key.rpartition(".")[0])
            values = values.mT if module.is_transposed and not found[3] else values
            pair = (
                values.chunk(2, 1) if module.is_concatenated else (values[:, ::2], values[:, 1::2])
            )
            for part, own in (
                [("down", values)] if found[2] == "down" else zip(["gate", "up"], pair, strict=True)
            ):
                yield f"blk.{found[1]}.ffn_{part}_exps.{'bias' if found[3] else 'weight'}", own
            continue
        if architecture == "llama" and re.search("[qk]_proj", key):
            values = regrouped(values, 0, len(values) // config.head_dim, 2, -1)
        elif architecture == "gpt2" and ".c_" in key:
            values = values.t()
        elif "linear_attn" in key:
            values = of_delta_rule(key, values, config)
        elif key.endswith("norm.weight") and architecture.startswith(("gemma3", "qwen35")):
            values = values + 1
        key = key.replace("dt_bias", "dt_proj.bias")
        key = re.sub("(sinks|layer_scalar)$", r"\1.weight", key)
        yield str(names.get_name(key, (".weight", ".bias"))), values
    if architecture == "gemma4":
        rotated = model.model.rotary_emb.full_attention_inv_freq > 0
        yield "rope_freqs.weight", torch.where(rotated, 1.0, 1e30)
    if getattr(config, "rope_parameters", {}).get("rope_type") == "llama3":
        plain = config.rope_parameters["rope_theta"] ** -(
            torch.arange(0, config.head_dim, 2) / config.head_dim
        )
        yield "rope_freqs.weight", plain / type(model.model.rotary_emb)(config).inv_freq


def add_tokenizer(file: gguf.GGUFWriter, tokenizer: Any) -> None:
    """One of byte pairs."""
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(tokens)
    special = tokenizer.get_added_vocab()
    file.add_token_types(
        [gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in tokens]
    )
    file.add_token_merges([" ".join(pair) for pair in merges])
    file.add_add_bos_token(False)
    file.add_bos_token_id(tokenizer.bos_token_id or tokenizer.eos_token_id)
    file.add_eos_token_id(tokenizer.eos_token_id)
    if tokenizer.chat_template:
        file.add_chat_template(tokenizer.chat_template)


def write_gguf(
    path: Path, model: Any, encode: Encoder = as_floats, tokenizer: Any = None, **options: Any
) -> Path:
    """`options` are those of `GGUFWriter`. A model on the meta device gets norms of 1."""
    architecture = ARCHITECTURES.get(model.config.model_type, model.config.model_type)
    file = gguf.GGUFWriter(path, architecture, **options)
    file.add_name("model")
    for key, value in settings_of(model).items():
        add: Any = {int: file.add_uint32, float: file.add_float32, str: file.add_string}.get(
            type(value), file.add_array
        )
        add(f"{architecture}.{key}", value)
    add_tokenizer(file, tokenizer) if tokenizer else file.add_tokenizer_model("none")
    for name, values in tensors_of(model, architecture):
        if values.dim() > 1 and not re.search("bias|conv1d|gate_inp|position|rel_b", name):
            data, kind = encode(name, values)
        elif values.is_meta:
            data, kind = as_floats(
                name,
                torch.ones(values.shape) if "norm" in name else 0.02 * torch.randn(values.shape),
            )
        else:
            data, kind = as_floats(name, values)
        file.add_tensor(name, data, raw_dtype=kind)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return path
