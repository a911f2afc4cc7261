"""The one line that applies everything that makes a model quicker."""

from typing import Any, TypeVar

import torch

from gpuops.hf._fused_layers.layers import fuse_layers
from gpuops.hf._fused_loss.patch import fused_loss, patch_loss, without_peft
from gpuops.hf._generation.generate import sample, with_quick_config
from gpuops.hf._subclass import blank_module, change

Model = TypeVar("Model", bound=torch.nn.Module)


def optimize(model: Model, **loss_options: Any) -> Model:
    """Applies `patch_loss` and the fused layers, speeds up `generate`, and returns the same model.

    The fused layers and the quicker `generate` take effect while the model is on the `vulkan`
    device. It may come before or after `quantize`, PEFT and `.to("vulkan")`.

    Args:
        model: Any model that `patch_loss` takes.
        loss_options: Those of `patch_loss`.
    """
    language_model = without_peft(patch_loss(model, **loss_options))
    fuse_layers(language_model)
    change(language_model, generating)
    return model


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
