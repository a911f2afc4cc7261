"""Tiny stock transformers models of the architectures that the device runs with no fallback."""

import torch
import transformers as tf

VOCABULARY = 99
COMMON = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BLOCKS = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
GROUPED = COMMON | BLOCKS | {"num_key_value_heads": 2}

DECODERS = {
    "llama": tf.LlamaConfig(**GROUPED),
    "qwen3": tf.Qwen3Config(**GROUPED, head_dim=16),
    "qwen3_moe": tf.Qwen3MoeConfig(
        **GROUPED, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16
    ),
    "gemma3": tf.Gemma3TextConfig(
        **GROUPED, head_dim=8, sliding_window=4, layer_types=["sliding_attention", "full_attention"]
    ),
    "phi3": tf.Phi3Config(**GROUPED),
    "gpt2": tf.GPT2Config(**COMMON, n_embd=32, n_layer=2, n_head=4, n_positions=256),
}
OTHERS = {
    "bert": (tf.AutoModelForMaskedLM, tf.BertConfig(**COMMON, **BLOCKS)),
    "t5": (
        tf.AutoModelForSeq2SeqLM,
        tf.T5Config(
            **COMMON,
            d_model=32,
            d_kv=8,
            d_ff=48,
            num_layers=2,
            num_heads=4,
            decoder_start_token_id=1,
        ),
    ),
}
ALL = {name: (tf.AutoModelForCausalLM, config) for name, config in DECODERS.items()} | OTHERS


def tiny(name):
    """In evaluation mode, so without dropout."""
    torch.manual_seed(0)
    kind, config = ALL[name]
    return kind.from_config(type(config).from_dict(config.to_dict())).eval()


def batch(device, length=11, padded=True):
    tokens = torch.randint(
        3, VOCABULARY, (3, length), generator=torch.Generator().manual_seed(length)
    )
    mask = torch.ones_like(tokens)
    if padded:
        mask[1, :2] = 0
    inputs = {
        "input_ids": tokens * mask,
        "attention_mask": mask,
        "labels": tokens.masked_fill(mask == 0, -100),
    }
    return {name: tensor.to(device) for name, tensor in inputs.items()}
