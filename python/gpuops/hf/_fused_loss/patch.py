"""Gives a causal language model a forward that goes from hidden states straight to the loss."""

import inspect
from typing import Any, TypeVar

import torch

import gpuops
from gpuops.hf._fused_loss.bypass import (
    marked,
    note_new_forward,
    note_options,
    warn_if_labels_withheld,
)
from gpuops.hf._fused_loss.forward import (
    forward_with_loss,
    moved,
    reshapes_logits,
    without_chunking,
)
from gpuops.hf._fused_loss.obstacles import is_patched, obstacle_to_patching, without_peft
from gpuops.hf._subclass import blank_module, change

Model = TypeVar("Model", bound=torch.nn.Module)

LOSS_OPTIONS = (
    "weight",
    "ignore_index",
    "reduction",
    "label_smoothing",
    "z_loss",
    "softcap",
    "logit_scale",
    "normalizer",
    "chunk_rows",
)


def patch_loss(model: Model, **loss_options: Any) -> Model:
    """Makes `model(labels=...)` use `linear_cross_entropy`, and returns the same model.

    Such calls return `logits=None`, unless they pass `return_logits=True` or come from the
    `Trainer`'s evaluation. Calls without labels are unchanged. Patching again replaces the options.

    Args:
        model: A transformers model that predicts the next token, or a PEFT model of one.
        loss_options: Any of `weight`, `ignore_index`, `reduction`, `label_smoothing`, `z_loss`,
            `softcap`, `logit_scale`, `normalizer` and `chunk_rows`.
    """
    if obstacle := obstacle_to_patching(model):
        raise TypeError(f"patch_loss: {obstacle}")
    language_model = without_peft(model)
    check_options(language_model, loss_options)
    if not is_patched(language_model):
        install_forward(language_model)
    language_model._gpuops_loss_options = loss_options
    note_options(language_model)
    return model


def check_options(model: Any, options: dict[str, Any]) -> None:
    if unknown := sorted(options.keys() - LOSS_OPTIONS):
        raise TypeError(
            f"patch_loss: expected options among {', '.join(LOSS_OPTIONS)}, "
            f"got {', '.join(unknown)}"
        )
    if reshapes_logits(options) and (softcap := own_softcap(model)) is not None:
        raise ValueError(
            f"patch_loss: this {type(model).__name__} already caps its logits at {softcap}, so it "
            "takes neither softcap nor logit_scale; change config.final_logit_softcapping instead"
        )
    # On meta tensors the op checks the values and starts no device.
    head = model.get_output_embeddings()
    classes = getattr(head, "out_features", None) or model.config.get_text_config().vocab_size
    logits = torch.empty(1, classes, dtype=torch.float32, device="meta")
    target = torch.empty(1, dtype=torch.int64, device="meta")
    gpuops.fused_cross_entropy(logits, target, **without_chunking(moved(options, logits.device)))


def own_softcap(model: Any) -> float | None:
    """A config may have the setting though the model's forward does not apply it."""
    name = "final_logit_softcapping"
    forwards = (vars(base)["forward"] for base in type(model).__mro__ if "forward" in vars(base))
    is_applied = any(name in inspect.unwrap(each).__code__.co_names for each in forwards)
    return getattr(model.config.get_text_config(), name, None) if is_applied else None


def install_forward(model: Any) -> None:
    """Changes the instance's class: a forward stored on it would tie replicas to the original."""
    change(model, fused_loss)
    if "_old_forward" in vars(model):  # device_map's wrapper calls this
        model._old_forward = type(model).forward.__get__(model)
    else:
        vars(model).pop("forward", None)


def fused_loss(unpatched: Any) -> dict[str, Any]:
    signature = inspect.signature(unpatched.forward)
    parameters = list(signature.parameters.values())[1:]
    positional = tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return_logits = kwargs.pop("return_logits", None)
        inputs = dict(**dict(zip(positional[: len(args)], args, strict=True)), **kwargs)
        if self._gpuops_loss_options is None:
            return unpatched.forward(self, *args, **kwargs)
        if inputs.get("labels") is not None:
            return forward_with_loss(self, unpatched.forward, marked(self, inputs), return_logits)
        output = unpatched.forward(self, *args, **marked(self, kwargs))
        warn_if_labels_withheld(self, inputs, output)
        return output

    def set_attribute(self: Any, name: str, value: Any) -> None:
        unpatched.__setattr__(self, name, value)
        if name == "forward" and self._gpuops_loss_options is not None:
            note_new_forward(self, value)

    # The Trainer and generate read the signature. functools.wraps would also set __wrapped__,
    # which accelerate follows to the end when it takes autocast off, and so past the patch.
    forward.__signature__ = signature  # type: ignore[attr-defined]
    forward.__doc__ = unpatched.forward.__doc__
    return {
        "__setattr__": set_attribute,
        "forward": forward,
        # So that type(model)(config) and model.from_pretrained(...) behave as unpatched models.
        "_gpuops_loss_options": None,
        "_gpuops_is_watched": False,
    }


def blank_patched_model(unpatched: type) -> Any:
    """Opens the pickles that name no changes."""
    return blank_module(unpatched, fused_loss)
