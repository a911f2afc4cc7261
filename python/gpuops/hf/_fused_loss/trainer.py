"""Tells the Trainer what it needs to know of a patched or quantized model, and the reverse."""

import functools
from types import SimpleNamespace
from typing import Any

from gpuops.hf._fused_loss.forward import EVALUATION
from gpuops.hf._quantization.config import METHODS, method_of


def adapt_trainer(module: Any) -> None:
    pass_on_loss_only(module.Trainer)
    refuse_to_train_without_adapters(module)


def pass_on_loss_only(trainer: Any) -> None:
    """Not as an argument, which a `compute_loss` of the user's own may pass too."""
    step = trainer.prediction_step

    @functools.wraps(step)
    def prediction_step(
        self: Any, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        EVALUATION.wants_logits = not prediction_loss_only
        try:
            return step(self, model, inputs, prediction_loss_only, *args, **kwargs)
        finally:
            EVALUATION.wants_logits = True

    trainer.prediction_step = prediction_step


def refuse_to_train_without_adapters(module: Any) -> None:
    """The model does not set `is_quantized` itself, since that also forbids `half` and `float`."""
    validate = module.validate_quantization_for_training

    @functools.wraps(validate)
    def validate_ours_too(model: Any) -> None:
        is_bare = method_of(model) in METHODS.values() and not hasattr(model, "peft_config")
        validate(SimpleNamespace(is_quantized=True) if is_bare else model)

    module.validate_quantization_for_training = validate_ours_too
