"""Gives a causal language model a forward that goes from hidden states straight to the loss."""

import inspect
from typing import Any, TypeVar

import torch

import gpuops
from gpuops.hf._architectures import BY_MODEL, Architecture, forward_owner
from gpuops.hf._fused_loss.bypass import (
    marked,
    note_new_forward,
    note_options,
    warn_if_labels_withheld,
)
from gpuops.hf._fused_loss.forward import (
    check_stock_loss,
    forward_with_loss,
    moved,
    own_softcap,
    without_chunking,
)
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
        model: A language model that docs/fine-tuning.md lists, or a PEFT model of one.
        loss_options: Any of `weight`, `ignore_index`, `reduction`, `label_smoothing`, `z_loss`,
            `softcap`, `logit_scale`, `normalizer` and `chunk_rows`.
    """
    language_model = without_peft(model)
    known = getattr(language_model, "_gpuops_architecture", None)
    architecture = known or architecture_of(type(language_model))
    check_stock_loss(language_model)
    check_options(language_model, architecture, loss_options)
    if known is None:
        install_forward(language_model)
    language_model._gpuops_loss_options = loss_options
    note_options(language_model)
    return model


def without_peft(model: Any) -> Any:
    if not hasattr(model, "get_base_model"):
        return model
    if model.active_peft_config.peft_type == "CPT":
        raise TypeError(
            "patch_loss: PEFT's CPT computes a loss of its own from the logits, "
            "so leave this model unpatched"
        )
    return model.get_base_model()


def architecture_of(model_class: type) -> Architecture:
    """Judges a class by whose forward it runs, so that a subclass that keeps it is accepted."""
    owner = forward_owner(model_class)
    if owner.__name__ in BY_MODEL and owner.__module__.startswith("transformers.models."):
        author = inspect.unwrap(vars(owner)["forward"]).__module__
        if author == owner.__module__:
            return BY_MODEL[owner.__name__]
        raise TypeError(
            f"patch_loss: {author} has replaced the forward of {owner.__name__}; "
            "use either that library's loss or this one"
        )
    raise TypeError(
        f"patch_loss: cannot tell what the forward of {model_class.__module__}."
        f"{model_class.__name__} does to its logits; expected one of transformers' "
        f"{', '.join(BY_MODEL)}, or a subclass that keeps its forward. Patch before wrapping "
        "or compiling a model; in a forward of your own, call gpuops.linear_cross_entropy"
    )


def check_options(model: Any, architecture: Architecture, options: dict[str, Any]) -> None:
    if unknown := sorted(options.keys() - LOSS_OPTIONS):
        raise TypeError(
            f"patch_loss: expected options among {', '.join(LOSS_OPTIONS)}, "
            f"got {', '.join(unknown)}"
        )
    own_softcap(model, architecture, options)
    # On meta tensors the op checks the values and starts no device.
    classes = model.config.get_text_config().vocab_size
    logits = torch.empty(1, classes, dtype=torch.float32, device="meta")
    target = torch.empty(1, dtype=torch.int64, device="meta")
    gpuops.fused_cross_entropy(logits, target, **without_chunking(moved(options, logits.device)))


def install_forward(model: Any) -> None:
    """Changes the instance's class: a forward stored on it would tie replicas to the original."""
    unpatched: Any = type(model)
    # device_map wraps forward on the instance, and keeps the method that it calls in _old_forward.
    dispatched = "_old_forward" in vars(model)
    stored = vars(model).get("_old_forward" if dispatched else "forward")
    if stored is not None and getattr(stored, "__func__", None) is not unpatched.forward:
        raise TypeError(
            f"patch_loss: something has replaced the forward of this {type(model).__name__}; "
            "patch before training starts or Accelerator.prepare, and use no other loss patch"
        )
    change(model, fused_loss)
    if dispatched:
        model._old_forward = type(model).forward.__get__(model)
    elif stored is not None:
        del model.forward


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
        "_gpuops_architecture": architecture_of(unpatched),
        # So that type(model)(config) and model.from_pretrained(...) behave as unpatched models.
        "_gpuops_loss_options": None,
        "_gpuops_is_watched": False,
    }


def blank_patched_model(unpatched: type) -> Any:
    """Opens the pickles that name no changes."""
    return blank_module(unpatched, fused_loss)
