"""Small models of the kinds that GGUF files hold."""

import itertools

import gguf
import tokenizers
import torch
import transformers
from transformers.integrations.gguf.gguf_conversion_mapping import GGUF_ARCHS

from benchmarks.device.gguf_files import Kind, drawn_blocks, write_gguf

PACKED = [
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q8_0",
    "Q2_K",
    "Q3_K",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
    "MXFP4",
]
SIZES = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 258}
USUAL = SIZES | {"intermediate_size": 256, "num_key_value_heads": 2, "head_dim": 64}
MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
HYBRID = USUAL | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": {"rope_theta": 1e6, "mrope_section": [3, 3, 2], "mrope_interleaved": True},
}
LINEAR_ROTATION = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "rope_theta": 1e4,
    "original_max_position_embeddings": 64,
}
MODELS = {
    "llama": USUAL
    | {
        "tie_word_embeddings": True,
        "rope_parameters": LLAMA3 | {"rope_theta": 5e5, "original_max_position_embeddings": 8192},
        "max_position_embeddings": 2**17,
    },
    "qwen2": USUAL | {"rope_parameters": YARN, "max_position_embeddings": 256},
    "qwen2_moe": USUAL | MIXTURE | {"shared_expert_intermediate_size": 256},
    "qwen3": USUAL,
    "qwen3_moe": USUAL | MIXTURE | {"norm_topk_prob": True},
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | MIXTURE | {"shared_expert_intermediate_size": 256},
    "gpt_oss": USUAL | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
    "gemma3_text": USUAL
    | {
        "num_hidden_layers": 6,
        "sliding_window": 8,
        "query_pre_attn_scalar": 64,
        "rope_parameters": {
            "full_attention": LINEAR_ROTATION,
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    },
    "gemma4_text": USUAL
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 8,
        "global_head_dim": 128,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 258,
        "final_logit_softcapping": 3.0,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 256,
    },
    "gpt2": SIZES,
}
if "qwen35moe" not in GGUF_ARCHS:  # the oldest transformers cannot map it
    del MODELS["qwen3_5_moe_text"]


def byte_tokenizer():
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "qq"]
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE({t: i for i, t in enumerate(tokens)}, [("q", "q")])
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|end|>")


def small_model(model_type, **changes):
    torch.manual_seed(0)
    ends = {"bos_token_id": 257, "eos_token_id": 257, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, **MODELS[model_type] | ends | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        parameter.data += 0.03 * torch.randn_like(parameter)
        if model_type == "gemma4_text" and "q_norm" in name:
            parameter.data /= 8  # nothing else scales its scores
        if name.endswith("A_log"):
            # A state that forgets at once gives outputs near 0, whose error the norm magnifies.
            parameter.data -= 5
    return model.eval()


def packed_and_expanded(folder, model, kinds=PACKED, **options):
    """A file of drawn blocks, whose matrices take the types in turn, and one of their values."""
    turns, values = itertools.cycle(Kind[name] for name in kinds), {}

    def packed(name, matrix):
        kind = next(turns)
        blocks = drawn_blocks(kind, list(matrix.shape))
        values[name] = gguf.dequantize(blocks, kind), Kind.F32
        return blocks, kind

    return (
        write_gguf(folder / "packed.gguf", model, packed, byte_tokenizer(), **options),
        write_gguf(folder / "expanded.gguf", model, lambda name, _: values[name], byte_tokenizer()),
    )
