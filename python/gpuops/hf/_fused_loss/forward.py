"""Runs a model's own forward, with a fused loss in place of its head and its loss function."""

import threading
import warnings
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gpuops
from gpuops._patches import wrap
from gpuops.hf._architectures import decoder_of
from gpuops.hf._fused_loss.deferred import DeferredLogits, deferring, real
from gpuops.hf._fused_loss.obstacles import head_name, obstacle_in_head, obstacle_in_loss_function
from gpuops.nn._quantized.layer import QuantizedLinear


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
    """The model, as its stock forward sees it. The head that it names gives deferred logits."""

    def __init__(self, model: Any, deferred_head: str | None) -> None:
        self._model = model
        self._head_path = deferred_head.split(".") if deferred_head else []
        self._has_computed_loss = False

    def __getattr__(self, name: str) -> Any:
        model = self._model
        value = getattr(model, name)
        if [name] == self._head_path[:1]:
            return deferring(value, self._head_path[1:])
        # The stock forward reads its decoder's result by name, even if the config asks for tuples.
        if name == model.base_model_prefix and not model.config.return_dict:
            return partial(value, return_dict=True) if value is decoder_of(model) else value
        return value

    def loss_function(
        self,
        logits: Any,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int | None = None,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        """Has the parameters of transformers' `ForCausalLMLoss`."""
        self._has_computed_loss = True
        options = options_for_call(self._model, num_items_in_batch, ignore_index)
        target = next_tokens(labels, shift_labels, options["ignore_index"])
        if isinstance(logits, DeferredLogits) and (fused := with_steps_of(logits, options)):
            hidden, head = logits.hidden, logits.head
            fused = moved(fused, hidden.device)
            weight: Any = head._as_head() if isinstance(head, QuantizedLinear) else head.weight
            return gpuops.linear_cross_entropy(
                hidden, weight, aligned(target, hidden), linear_bias=head.bias, **fused
            )
        logits = real(logits)
        options = without_chunking(moved(options, logits.device))
        return gpuops.fused_cross_entropy(logits, aligned(target, logits), class_dim=-1, **options)


def with_steps_of(logits: DeferredLogits, options: dict[str, Any]) -> dict[str, Any] | None:
    """The options that also do what the model has done to its logits, if any can."""
    if logits.computed is not None or (logits.cap is not None and reshapes_logits(options)):
        return None
    if logits.cap is None:
        return options | {"logit_scale": options.get("logit_scale", 1.0) * logits.scale}
    return options | {"logit_scale": logits.scale * logits.cap, "softcap": logits.cap}


def reshapes_logits(options: dict[str, Any]) -> bool:
    return options.get("softcap") is not None or options.get("logit_scale", 1) != 1


def forward_with_loss(
    model: Any, stock_forward: Any, inputs: dict[str, Any], return_logits: bool | None
) -> Any:
    if obstacle := obstacle_in_loss_function(model):
        raise TypeError(f"patch_loss: {obstacle}")
    return_dict = inputs.get("return_dict")
    inputs["return_dict"] = True
    if return_logits is None:
        # Only the Trainer counts items in eval mode.
        is_evaluation = not model.training and inputs.get("num_items_in_batch") is not None
        return_logits = is_evaluation and EVALUATION.wants_logits

    stand_in = WithFusedLoss(model, None if return_logits else head_to_defer(model))
    output = stock_forward(stand_in, **inputs)
    if model._gpuops_loss_options and not stand_in._has_computed_loss:
        raise TypeError(
            f"patch_loss: this {type(model).__name__} computed its loss in its own way, so the "
            "options would have no effect; patch without them"
        )
    drops_logits = stand_in._has_computed_loss and not return_logits
    fields = {
        name: None if drops_logits and name == "logits" else real(value)
        for name, value in output.items()
    }
    if model.config.return_dict if return_dict is None else return_dict:
        return type(output)(**fields)
    # to_tuple() would drop the missing logits, and the cache would take their index.
    return tuple(fields.values())


def head_to_defer(model: Any) -> str | None:
    name = head_name(model)
    if name is None or (reason := obstacle_in_head(model.get_submodule(name))) is None:
        return name
    warnings.warn(
        f"patch_loss: {name} {reason}, so it is run and its logits are held in full; "
        "only a plain torch.nn.Linear, or a packed one but for int8, can be fused with the loss",
        stacklevel=2,
    )
    return None


def moved(options: dict[str, Any], device: torch.device) -> dict[str, Any]:
    return {
        name: value.to(device, torch.float32) if isinstance(value, Tensor) else value
        for name, value in options.items()
    }


def without_chunking(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name != "chunk_rows"}


def options_for_call(model: Any, items: Any, ignore_index: int | None) -> dict[str, Any]:
    options = {"ignore_index": -100, **model._gpuops_loss_options}
    if ignore_index is not None:
        options["ignore_index"] = ignore_index
    if items is not None:
        if options.get("reduction", "mean") != "mean" or options.get("normalizer") is not None:
            raise ValueError(
                "patch_loss: num_items_in_batch, which the Trainer passes, sets the mean's "
                "divisor; patch without the reduction and normalizer options"
            )
        options["normalizer"] = items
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
