"""Gives a causal language model a forward that goes from hidden states straight to the loss."""

import functools
import inspect
import warnings
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import modeling_utils
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutputWithCrossAttentions, CausalLMOutputWithPast

import gpuops
from gpuops.hf._loss_bypass import marked, warn_if_labels_withheld, watch_backbone
from gpuops.hf._subclass import has_hooks

Model = TypeVar("Model", bound=torch.nn.Module)


class Architecture(NamedTuple):
    backbone: str = "model"
    output: type = CausalLMOutputWithPast
    caps_logits: bool = False


# Each of these forwards is its backbone, lm_head, perhaps a soft cap, and the stock loss.
ARCHITECTURES = {
    "GPT2LMHeadModel": Architecture("transformer", CausalLMOutputWithCrossAttentions),
    "LlamaForCausalLM": Architecture(),
    "MistralForCausalLM": Architecture(),
    "Qwen2ForCausalLM": Architecture(),
    "Qwen3ForCausalLM": Architecture(),
    "GemmaForCausalLM": Architecture(),
    "Gemma2ForCausalLM": Architecture(caps_logits=True),
    "Gemma3ForCausalLM": Architecture(caps_logits=True),
}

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
        model: A GPT-2, Llama, Mistral, Qwen or Gemma causal language model, or a PEFT model of one.
        loss_options: Any of `weight`, `ignore_index`, `reduction`, `label_smoothing`, `z_loss`,
            `softcap`, `logit_scale`, `normalizer` and `chunk_rows`.
    """
    language_model = without_peft(model)
    unpatched = getattr(language_model, "_gpuops_unpatched_class", type(language_model))
    architecture = architecture_of(unpatched)
    check_stock_loss(language_model)
    check_options(language_model, architecture, loss_options)
    if not hasattr(language_model, "_gpuops_unpatched_class"):
        install_forward(language_model)
    language_model._gpuops_loss_options = loss_options
    return model


def without_peft(model: Any) -> Any:
    if not hasattr(model, "get_base_model"):
        return model
    if model.active_peft_config.peft_type == "CPT":
        raise TypeError("patch_loss: PEFT's CPT computes a loss of its own from the logits")
    return model.get_base_model()


def architecture_of(model_class: type) -> Architecture:
    """Judges a class by whose forward it runs, so that a subclass that keeps it is accepted."""
    owner = next((base for base in model_class.__mro__ if "forward" in vars(base)), model_class)
    if owner.__name__ in ARCHITECTURES and owner.__module__.startswith("transformers.models."):
        author = inspect.unwrap(vars(owner)["forward"]).__module__
        if author == owner.__module__:
            return ARCHITECTURES[owner.__name__]
        raise TypeError(f"patch_loss: {author} has replaced the forward of {owner.__name__}")
    raise TypeError(
        f"patch_loss: cannot tell what the forward of {model_class.__module__}."
        f"{model_class.__name__} does to its logits; expected one of transformers' "
        f"{', '.join(ARCHITECTURES)}, or a subclass that keeps its forward. Patch before wrapping "
        "or compiling a model; in a forward of your own, call gpuops.linear_cross_entropy"
    )


def check_stock_loss(model: Any) -> None:
    # Not through the loss_function property, which logs a warning for GPT-2.
    by_type = LOSS_MAPPING.get(model.loss_type, ForCausalLMLoss)
    if getattr(model, "_loss_function", by_type) is not ForCausalLMLoss:
        raise TypeError(
            f"patch_loss: this {type(model).__name__} has a custom loss_function, "
            "which the patch would bypass"
        )


def check_options(model: Any, architecture: Architecture, options: dict[str, Any]) -> None:
    if unknown := sorted(options.keys() - LOSS_OPTIONS):
        raise TypeError(
            f"patch_loss: expected options among {', '.join(LOSS_OPTIONS)}, "
            f"got {', '.join(unknown)}"
        )
    own_softcap(model, architecture, options)
    # On meta tensors the op checks the values and starts no device.
    logits = torch.empty(1, model.config.vocab_size, dtype=torch.float32, device="meta")
    target = torch.empty(1, dtype=torch.int64, device="meta")
    gpuops.fused_cross_entropy(logits, target, **without_chunking(moved(options, logits.device)))


def own_softcap(model: Any, architecture: Architecture, options: dict[str, Any]) -> float | None:
    softcap = model.config.final_logit_softcapping if architecture.caps_logits else None
    reshapes_logits = options.get("softcap") is not None or options.get("logit_scale", 1) != 1
    if softcap is not None and reshapes_logits:
        raise ValueError(
            f"patch_loss: this {type(model).__name__} already caps its logits at {softcap}, so it "
            "takes neither softcap nor logit_scale; change config.final_logit_softcapping instead"
        )
    return softcap


def moved(options: dict[str, Any], device: torch.device) -> dict[str, Any]:
    return {
        name: value.to(device, torch.float32) if isinstance(value, Tensor) else value
        for name, value in options.items()
    }


def without_chunking(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name != "chunk_rows"}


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
    model.__class__ = patched_class(unpatched)
    if dispatched:
        model._old_forward = type(model).forward.__get__(model)
    elif stored is not None:
        del model.forward


@functools.cache
def patched_class(unpatched: Any) -> Any:
    architecture = architecture_of(unpatched)
    signature = inspect.signature(unpatched.forward)
    parameters = list(signature.parameters.values())[1:]
    positional = tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return_logits = kwargs.pop("return_logits", None)
        inputs = dict(**dict(zip(positional[: len(args)], args, strict=True)), **kwargs)
        if self._gpuops_loss_options is None:
            return unpatched.forward(self, *args, **kwargs)
        if inputs.get("labels") is not None:
            return forward_with_loss(self, architecture, marked(self, inputs), return_logits)
        output = unpatched.forward(self, *args, **marked(self, kwargs))
        warn_if_labels_withheld(self, inputs, output)
        return output

    def set_attribute(self: Any, name: str, value: Any) -> None:
        unpatched.__setattr__(self, name, value)
        if name == "forward" and self._gpuops_loss_options is not None:
            watch_backbone(self, getattr(self, architecture.backbone))

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return blank_patched_model, (unpatched,), self.__getstate__()

    # The Trainer and generate read the signature. functools.wraps would also set __wrapped__,
    # which accelerate follows to the end when it takes autocast off, and so past the patch.
    forward.__signature__ = signature  # type: ignore[attr-defined]
    forward.__doc__ = unpatched.forward.__doc__
    members = {
        # save_pretrained and PEFT record the class's name and module.
        "__module__": unpatched.__module__,
        "__reduce_ex__": reduce,
        "__setattr__": set_attribute,
        "forward": forward,
        "_gpuops_unpatched_class": unpatched,
        # So that type(model)(config) and model.from_pretrained(...) behave as unpatched models.
        "_gpuops_loss_options": None,
        "_gpuops_is_watched": False,
    }
    return type(unpatched.__name__, (unpatched,), members)


def blank_patched_model(unpatched: type) -> Any:
    """Pickles name this function, since they cannot name a class that is made at run time."""
    return object.__new__(patched_class(unpatched))


def forward_with_loss(
    model: Any, architecture: Architecture, inputs: dict[str, Any], return_logits: bool | None
) -> Any:
    check_stock_loss(model)
    options = options_for_call(model._gpuops_loss_options, inputs)
    softcap = own_softcap(model, architecture, options)
    target = next_tokens(inputs.pop("labels"), inputs.get("shift_labels"), options["ignore_index"])
    return_dict = inputs.get("return_dict")
    inputs["return_dict"] = True
    if return_logits is None:
        # Only the Trainer counts items in eval mode, and it does not say whether it has metrics.
        return_logits = not model.training and inputs.get("num_items_in_batch") is not None

    if return_logits or head_must_run(model.lm_head):
        fields = dict(model._gpuops_unpatched_class.forward(model, **inputs))
        logits = fields["logits"] if return_logits else fields.pop("logits")
        loss = gpuops.fused_cross_entropy(
            logits, aligned(target, logits), **without_chunking(moved(options, logits.device))
        )
    else:
        kept = inputs.pop("logits_to_keep", 0)
        fields = dict(getattr(model, architecture.backbone)(**inputs))
        hidden = kept_positions(fields.pop("last_hidden_state"), kept)
        if softcap is not None:
            options["softcap"] = softcap
        loss = gpuops.linear_cross_entropy(
            hidden,
            model.lm_head.weight,
            aligned(target, hidden),
            linear_bias=model.lm_head.bias,
            **moved(options, hidden.device),
        )

    output = architecture.output(loss=loss, **fields)
    if model.config.return_dict if return_dict is None else return_dict:
        return output
    # to_tuple() would drop the missing logits, and the cache would take their index.
    return loss, output.logits, *(output[name] for name in output if name not in ("loss", "logits"))


def kept_positions(hidden: Tensor, kept: int | Tensor) -> Tensor:
    # Only the releases of transformers that have this function take a 2-D logits_to_keep.
    if hasattr(modeling_utils, "slice_logits_to_keep"):
        return modeling_utils.slice_logits_to_keep(hidden, kept)
    return hidden[:, -kept:] if isinstance(kept, int) else hidden[:, kept]


def options_for_call(patch_options: dict[str, Any], inputs: dict[str, Any]) -> dict[str, Any]:
    options = {"ignore_index": -100, **patch_options}
    if "ignore_index" in inputs:
        options["ignore_index"] = inputs["ignore_index"]
    if inputs.get("num_items_in_batch") is not None:
        if options.get("reduction", "mean") != "mean" or options.get("normalizer") is not None:
            raise ValueError(
                "patch_loss: num_items_in_batch, which the Trainer passes, sets the mean's "
                "divisor; patch without the reduction and normalizer options"
            )
        options["normalizer"] = inputs["num_items_in_batch"]
    return options


def next_tokens(labels: Tensor, shift_labels: Tensor | None, ignore_index: int) -> Tensor:
    """Shifts the labels rather than the hidden states, which would then need a copy."""
    if shift_labels is not None:
        return shift_labels
    return F.pad(labels[..., 1:], (0, 1), value=ignore_index)


def aligned(target: Tensor, rows: Tensor) -> Tensor:
    positions = rows.shape[:-1]
    if target.numel() != positions.numel():
        raise ValueError(
            f"patch_loss: expected a label for each of the {list(positions)} positions kept, "
            f"got labels of shape {list(target.shape)}"
        )
    return target.to(rows.device).reshape(positions)


def head_must_run(head: Any) -> bool:
    """Whether the head does more than F.linear. Asked on each call: adapters can come later."""
    if type(head).forward is not torch.nn.Linear.forward:
        reason = f"is a {type(head).__module__}.{type(head).__name__}"
    elif "forward" in vars(head):
        reason = "has a wrapped forward"
    elif type(head.weight) not in (torch.nn.Parameter, Tensor):
        reason = f"has a {type(head.weight).__name__} for a weight"
    elif has_hooks(head):
        reason = "has hooks"
    else:
        return False
    warnings.warn(
        f"patch_loss: lm_head {reason}, so it is run and its logits are held in full; "
        "only a plain torch.nn.Linear can be fused with the loss",
        stacklevel=2,
    )
    return True
