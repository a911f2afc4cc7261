"""A tiny model for each row of gpuops.hf's table, with settings that are not the defaults."""

import copy

import torch
import transformers
from hf_models import MIXED, VOCABULARY, decoder, exact_copy

EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
# hf_models.FAMILIES has the other rows.
TEXT = {
    "phi3": {"sliding_window": 4, "partial_rotary_factor": 0.5},
    "olmo2": {"attention_bias": True},
    "granite": {"logits_scaling": 0.3, "attention_multiplier": 0.7, "residual_multiplier": 0.6},
    "cohere": {"logit_scale": 1.7, "use_qk_norm": True},
    "glm": {},
    "glm4": {"partial_rotary_factor": 0.5},
    "smollm3": MIXED | {"use_sliding_window": True, "no_rope_layers": [1, 0]},
    "ministral": MIXED,
    "gpt_neox": {"rotary_pct": 0.5, "use_parallel_residual": False},
    "opt": {"ffn_dim": 24, "word_embed_proj_dim": 12, "dropout": 0.0, "init_std": 0.2},
    "mixtral": EXPERTS | {"num_local_experts": 4, "sliding_window": 4},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8, "norm_topk_prob": True},
}
LANGUAGE = {
    "vocab_size": VOCABULARY + 3,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# Random prompts hold none of these.
IMAGE, BEFORE_IMAGE, AFTER_IMAGE = range(VOCABULARY, VOCABULARY + 3)
VISION = {
    "gemma3": lambda: transformers.Gemma3Config(
        # The text model would apply this cap, and the model with a vision tower does not.
        text_config=LANGUAGE | MIXED | {"head_dim": 8, "final_logit_softcapping": 1.5},
        vision_config={"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        | {"num_attention_heads": 1, "image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=IMAGE,
        boi_token_index=BEFORE_IMAGE,
        eoi_token_index=AFTER_IMAGE,
        initializer_range=0.2,
    ),
    "qwen2_vl": lambda: transformers.Qwen2VLConfig(
        text_config=LANGUAGE
        | {
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 100.0,
                "mrope_section": [2, 1, 1],
            }
        },
        vision_config={
            "depth": 1,
            "embed_dim": 8,
            "hidden_size": 16,
            "num_heads": 1,
            "patch_size": 2,
        },
        image_token_id=IMAGE,
        video_token_id=VOCABULARY + 3,
        vision_start_token_id=BEFORE_IMAGE,
        vision_end_token_id=AFTER_IMAGE,
    ),
}
NAMES = [*TEXT, *VISION]


def model_and_reference(name, **changes):
    """In evaluation mode, with no end token."""
    if name in TEXT:
        model = decoder(name, **copy.deepcopy(TEXT[name]) | changes)[0]
    else:
        model = transformers.AutoModelForImageTextToText.from_config(VISION[name]()).eval()
        model.generation_config.eos_token_id = None
        model.generation_config.suppress_tokens = [IMAGE, BEFORE_IMAGE, AFTER_IMAGE]
    for key, parameter in model.named_parameters():
        if key.endswith("bias") or "norm" in key or "projection" in key:
            parameter.data += 0.2 * torch.randn_like(parameter)
    reference = exact_copy(model)
    if "num_experts_per_tok" in TEXT.get(name, {}):  # torch's grouped product has no float64
        reference.set_experts_implementation("eager")
    return model, reference


def with_an_image(name, inputs):
    """Puts an image of four tokens before the last token of each sequence."""
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    image = torch.tensor([BEFORE_IMAGE, *[IMAGE] * 4, AFTER_IMAGE]).expand(len(ids), -1)
    ids = torch.cat([ids[:, :-1], image, ids[:, -1:]], 1)
    inputs = {"input_ids": ids, "attention_mask": torch.cat([mask, torch.ones_like(image)], 1)}
    is_image = (ids == IMAGE).long()
    if name == "gemma3":
        return inputs | {"pixel_values": torch.randn(len(ids), 3, 8, 8), "token_type_ids": is_image}
    return inputs | {
        "pixel_values": torch.randn(len(ids) * 16, 24),
        "image_grid_thw": torch.tensor([[1, 4, 4]] * len(ids)),
        "mm_token_type_ids": is_image,
    }
