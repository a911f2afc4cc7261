"""The one line that applies everything that makes a model quicker."""

from typing import Any, TypeVar

import torch
from transformers import GenerationMixin, PreTrainedModel

from gpuops.hf._architectures import architecture_of
from gpuops.hf._fused_layers.recognition import fuse_layers
from gpuops.hf._fused_loss.obstacles import obstacle_to_patching, without_peft
from gpuops.hf._fused_loss.patch import fused_loss, patch_loss
from gpuops.hf._generation.generate import sample, with_quick_config
from gpuops.hf._generation.make_cache import obstacle_to_caching
from gpuops.hf._subclass import blank_module, change

Model = TypeVar("Model", bound=torch.nn.Module)


def optimize(model: Model, **loss_options: Any) -> Model:
    """Applies the fused loss, the fused layers and replay where they fit. Returns the model.

    The fused layers and the quicker `generate` take effect while the model is on the `vulkan`
    device. It may come before or after `quantize`, PEFT and `.to("vulkan")`. `explain` says what
    was left as it is, and why.

    Args:
        model: Any transformers model, or a PEFT model of one.
        loss_options: Those of `patch_loss`. It raises if they cannot take effect.
    """
    inner = transformers_model("optimize", model)
    if loss_options or obstacle_to_patching(model) is None:
        patch_loss(model, **loss_options)
    fuse_layers(inner)
    if obstacle_to_generating(inner) is None:
        change(inner, generating)
    return model


def transformers_model(caller: str, model: Any) -> Any:
    if not isinstance(inner := without_peft(model), PreTrainedModel):
        raise TypeError(
            f"{caller}: expected a transformers PreTrainedModel or a PEFT model of one, got "
            f"{type(model).__name__}; call it before wrapping or compiling a model"
        )
    return inner


def obstacle_to_generating(model: Any) -> str | None:
    """A listed model may yet be given other settings, so each `generate` call looks again."""
    if not issubclass(type(model), GenerationMixin):
        return "the model does not generate"
    if architecture_of(model) is not None:
        return None
    return (
        "the model has an encoder"
        if model.config.is_encoder_decoder
        else obstacle_to_caching(model)
    )


def generating(patched: Any) -> dict[str, Any]:
    def sample_quickly(self: Any, *args: Any, **kwargs: Any) -> Any:
        return sample(self, patched._sample, *args, **kwargs)

    def prepare_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        prepare = patched._prepare_generation_config
        return prepare(with_quick_config(self, prepare), *args, **kwargs)

    return {"_sample": sample_quickly, "_prepare_generation_config": prepare_config}


def blank_optimized_model(unpatched: type) -> Any:
    """Opens the pickles that name no changes."""
    return blank_module(unpatched, fused_loss, generating)
