"""Runs a model's own forward, with a fused loss in place of its head and its loss function."""

import threading
import warnings
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

import gpuops
from gpuops._patches import wrap
from gpuops.hf._architectures import Architecture, decoder_of
from gpuops.hf._stock_code import is_as_shipped
from gpuops.hf._subclass import has_hooks


class Evaluation(threading.local):
    wants_logits = True  # except while the Trainer evaluates with no metrics


EVALUATION = Evaluation()


@wrap("transformers.trainer:Trainer.prediction_step")
def pass_on_loss_only(
    stock: Any,
    self: Any,
    model: Any,
    inputs: Any,
    prediction_loss_only: bool,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Not as an argument, which a `compute_loss` of the user's own may pass too."""
    EVALUATION.wants_logits = not prediction_loss_only
    try:
        return stock(self, model, inputs, prediction_loss_only, *args, **kwargs)
    finally:
        EVALUATION.wants_logits = True


class WithFusedLoss:
    """The model, as its stock forward sees it.

    Unless the logits are needed, the head only keeps its input, and gives logits for no class.
    """

    def __init__(
        self, model: Any, options: dict[str, Any], shift_labels: Tensor | None, runs_head: bool
    ) -> None:
        self._model = model
        self._options = options
        self._shift_labels = shift_labels
        self._runs_head = runs_head

    def __getattr__(self, name: str) -> Any:
        model = self._model
        value = getattr(model, name)
        # The stock forward reads its decoder's result by name, even if the config asks for tuples.
        if name == model.base_model_prefix and not model.config.return_dict:
            return partial(value, return_dict=True) if value is decoder_of(model) else value
        return value

    def lm_head(self, hidden: Tensor) -> Tensor:
        if self._runs_head:
            return self._model.lm_head(hidden)
        self._hidden = hidden
        return hidden.new_empty((*hidden.shape[:-1], 0))

    def loss_function(self, logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        options = moved(self._options, logits.device)
        target = aligned(next_tokens(labels, self._shift_labels, options["ignore_index"]), logits)
        if self._runs_head:
            return gpuops.fused_cross_entropy(
                logits, target, class_dim=-1, **without_chunking(options)
            )
        head = self._model.lm_head
        return gpuops.linear_cross_entropy(
            self._hidden, head.weight, target, linear_bias=head.bias, **options
        )


def forward_with_loss(
    model: Any, stock_forward: Any, inputs: dict[str, Any], return_logits: bool | None
) -> Any:
    check_stock_loss(model)
    architecture = model._gpuops_architecture
    options = options_for_call(model._gpuops_loss_options, inputs)
    softcap = own_softcap(model, architecture, options)
    return_dict = inputs.get("return_dict")
    inputs["return_dict"] = True
    if return_logits is None:
        # Only the Trainer counts items in eval mode.
        is_evaluation = not model.training and inputs.get("num_items_in_batch") is not None
        return_logits = is_evaluation and EVALUATION.wants_logits

    runs_head = return_logits or head_must_run(model.lm_head)
    if not runs_head:
        options["logit_scale"] = options.get("logit_scale", 1.0) * architecture.logit_scale(model)
        if softcap is not None:
            options["softcap"] = softcap
    stand_in = WithFusedLoss(model, options, inputs.get("shift_labels"), runs_head)
    output = stock_forward(stand_in, **inputs)

    fields = {
        name: value if return_logits or name != "logits" else None for name, value in output.items()
    }
    if model.config.return_dict if return_dict is None else return_dict:
        return type(output)(**fields)
    # to_tuple() would drop the missing logits, and the cache would take their index.
    return tuple(fields.values())


def check_stock_loss(model: Any) -> None:
    # Not through the loss_function property, which logs a warning for GPT-2.
    by_type = LOSS_MAPPING.get(model.loss_type, ForCausalLMLoss)
    if getattr(model, "_loss_function", by_type) is not ForCausalLMLoss:
        raise TypeError(
            f"patch_loss: this {type(model).__name__} has a custom loss_function, "
            "which the patch would bypass; remove it, or leave this model unpatched"
        )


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
    elif "forward" in vars(head) or not is_as_shipped(torch.nn.Linear):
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
