"""Warns when a model that has `patch_loss` is trained by some other loss."""

import warnings
from typing import Any

import torch

from gpuops.hf._architectures import decoder_of
from gpuops.hf._fused_loss.trl import gets_fused_scores

# A keyword that the patched forward sends to the backbone, whose hook takes it out again.
MARK = "_gpuops_through_patch"
# Marks a decoder whose other loss runs the fused kernels too, with no option to be dropped.
LOSES_NOTHING = "_gpuops_bypass_is_harmless"
NO_EFFECT = "so the patch and its options have no effect on this loss"


def note_new_forward(model: Any, forward: Any) -> None:
    """Only a call shows whether the new forward calls ours.

    The hook is on the decoder because PEFT calls the model's forward without its hooks.
    """
    decoder = decoder_of(model)
    if not model._gpuops_is_watched:
        decoder.register_forward_pre_hook(warn_unless_marked, with_kwargs=True)
        model._gpuops_is_watched = True
    if gets_fused_scores(forward, model.device) and not model._gpuops_loss_options:
        vars(decoder)[LOSES_NOTHING] = True


def note_options(model: Any) -> None:
    if model._gpuops_loss_options:
        vars(decoder_of(model)).pop(LOSES_NOTHING, None)


def marked(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    return {**inputs, MARK: True} if model._gpuops_is_watched else inputs


def warn_unless_marked(backbone: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """Pickles name this function."""
    if MARK not in kwargs and backbone.training and LOSES_NOTHING not in vars(backbone):
        warnings.warn(
            "patch_loss: the model's forward was replaced after patching, as TRL's trainers do, "
            f"and this call went round the patch, {NO_EFFECT}. Train with transformers' Trainer, "
            "or use the other library's own loss settings",
            stacklevel=2,
        )
    return args, {name: value for name, value in kwargs.items() if name != MARK}


def warn_if_labels_withheld(model: Any, inputs: dict[str, Any], output: Any) -> None:
    """A call without labels is ordinary, unless a loss is then computed from its logits."""
    if inputs.get("num_items_in_batch") is not None:
        warn_of_outside_loss()
    elif model._gpuops_loss_options and not torch.compiler.is_compiling():
        logits = output[0]
        if logits.requires_grad:
            logits.register_hook(lambda _: warn_of_outside_loss())


def warn_of_outside_loss() -> None:
    warnings.warn(
        "patch_loss: the model got no labels and the loss comes from its logits, as with the "
        f"Trainer's label_smoothing_factor or compute_loss_func, {NO_EFFECT}. Pass labels to the "
        "model, and give label_smoothing to patch_loss",
        stacklevel=2,
    )
