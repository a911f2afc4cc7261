"""Tiny stock models that see, hear or draw. Each function gives one, and its inputs."""

import torch
import transformers as tf
from tiny_models import BLOCKS, COMMON, GROUPED

IMAGE = 90
LABELS = torch.tensor([0, 1, 1])


def classifier(config):
    model = tf.AutoModelForImageClassification.from_config(config)
    return model, {"pixel_values": torch.randn(3, 3, 48, 48), "labels": LABELS}


def vit():
    model, inputs = classifier(tf.ViTConfig(**BLOCKS, image_size=32, patch_size=8))
    return model, inputs | {"interpolate_pos_encoding": True}


def resnet():
    return classifier(tf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2]))


def convnext():
    return classifier(tf.ConvNextConfig(num_stages=2, hidden_sizes=[12, 24], depths=[1, 1]))


def clip():
    config = tf.CLIPConfig(
        text_config=COMMON | BLOCKS, vision_config=BLOCKS | {"image_size": 28, "patch_size": 14}
    )
    inputs = {"input_ids": torch.randint(3, IMAGE, (3, 6)), "return_loss": True}
    return tf.CLIPModel(config), inputs | {"pixel_values": torch.randn(3, 3, 28, 28)}


def whisper():
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 48}
    config = tf.WhisperConfig(
        **COMMON,
        **{f"{half}_{k}": v for half in ("encoder", "decoder") for k, v in sizes.items()},
        d_model=32,
        num_mel_bins=10,
        max_source_positions=30,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
    )
    inputs = {"input_features": torch.randn(2, 10, 60), "labels": torch.randint(3, IMAGE, (2, 5))}
    return tf.WhisperForConditionalGeneration(config), inputs


def with_image(config, image_tokens, **inputs):
    tokens = torch.tensor([[1, 5, 91, *[IMAGE] * image_tokens, 92, 7, 8]])
    inputs |= {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}
    return tf.AutoModelForImageTextToText.from_config(config), inputs


def qwen3_vl():
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 4}
    vision |= {"patch_size": 4, "out_hidden_size": 32, "num_position_embeddings": 16}
    config = tf.Qwen3VLConfig(
        text_config=GROUPED | {"head_dim": 8, "rope_parameters": rope},
        vision_config=vision | {"deepstack_visual_indexes": [0]},
        image_token_id=IMAGE,
        vision_start_token_id=91,
        vision_end_token_id=92,
        video_token_id=93,
    )
    model, inputs = with_image(
        config, 6, pixel_values=torch.randn(24, 96), image_grid_thw=torch.tensor([[1, 4, 6]])
    )
    return model, inputs | {"mm_token_type_ids": (inputs["input_ids"] == IMAGE).int()}


def gemma3():
    config = tf.Gemma3Config(
        text_config=GROUPED | {"head_dim": 8, "sliding_window": 4},
        vision_config=BLOCKS | {"image_size": 28, "patch_size": 7, "vision_use_head": False},
        mm_tokens_per_image=4,
        image_token_index=IMAGE,
    )
    model, inputs = with_image(config, 4, pixel_values=torch.randn(1, 3, 28, 28))
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
    return model, inputs | {"token_type_ids": (inputs["input_ids"] == IMAGE).long()}


def mistral3():
    vision = BLOCKS | {"model_type": "pixtral", "image_size": 48, "patch_size": 6, "head_dim": 8}
    config = tf.Mistral3Config(
        text_config=GROUPED | {"model_type": "mistral", "head_dim": 8},
        vision_config=vision,
        image_token_index=IMAGE,
    )
    sizes = torch.tensor([[24, 36]])
    return with_image(config, 6, pixel_values=torch.randn(1, 3, 24, 36), image_sizes=sizes)


def unet():
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=16,
        attention_head_dim=2,
    )
    inputs = {"sample": torch.randn(2, 4, 9, 12), "timestep": torch.tensor([3, 20])}
    return model, inputs | {"encoder_hidden_states": torch.randn(2, 5, 16)}


def vae():
    from diffusers import AutoencoderKL

    model = AutoencoderKL(
        block_out_channels=(8, 16),
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        norm_num_groups=4,
    )
    return model, {"sample": torch.randn(2, 3, 12, 16)}


def flux():
    from diffusers import FluxTransformer2DModel

    model = FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    )
    return model, {
        "hidden_states": torch.randn(2, 12, 4),
        "encoder_hidden_states": torch.randn(2, 5, 32),
        "pooled_projections": torch.randn(2, 32),
        "timestep": torch.tensor([0.003, 0.02]),
        "img_ids": torch.randint(4, (12, 3)).float(),
        "txt_ids": torch.zeros(5, 3),
    }


WRITERS = [whisper, qwen3_vl, gemma3, mistral3]
ALL = [vit, resnet, convnext, clip, *WRITERS, unet, vae, flux]
