"""Replaces a model's linear layers with quantized ones, and those with float ones again."""

from collections.abc import Iterable
from typing import Any, TypeVar

from torch.nn import Module
from transformers import PreTrainedModel

from gpuops.hf._layer_choice import choose_layers
from gpuops.hf._quantization_config import METHODS, QuantizationConfig
from gpuops.hf._swap_layers import dequantize_layers, quantize_layers

Model = TypeVar("Model", bound=Module)


def quantize(
    model: Model,
    *,
    bits: int = 8,
    group_size: int = 32,
    skip: Iterable[str] | None = None,
    rotate: Iterable[str] | None = None,
) -> Model:
    """Quantizes the model's `Linear` and `Conv1D` layers, and returns the same model.

    If it raises, the model is unchanged. A name in `skip` or `rotate`, such as "down_proj" or
    "layers.0", matches every layer that has it between the dots of its full name. "lm_head" is the
    output embeddings, whatever the model calls them.

    Args:
        model: A transformers model, not yet wrapped or given adapters.
        bits: 8 makes the layers `Int8Linear`, and 4 makes them `Int4Linear`.
        group_size: With 4 bits, the number of weights that share a scale.
        skip: The layers to leave as they are. By default the task heads: all that lies outside the
            base model, and poolers.
        rotate: With 8 bits, the layers that rotate their input against outliers, as in
            `Int8Linear.from_float`. By default all whose width allows it, except attention's in
            GPT-2 and Llama.
    """
    config = QuantizationConfig(bits=bits, group_size=group_size, skip=skip, rotate=rotate)
    check_model(model)
    quantize_layers(model, choose_layers(model, config))
    return model


def dequantize(model: Model) -> Model:
    """Turns the quantized layers into float ones of the model's dtype, and returns the same model.

    The weights are those that the layers stood for, so the rounding stays. If it raises, the model
    is unchanged.

    Args:
        model: A transformers model, or a PEFT model of one.
    """
    inner: Any = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    if not isinstance(inner, PreTrainedModel):
        raise TypeError(
            "dequantize: expected model to be a transformers PreTrainedModel, got "
            f"{type(model).__name__}; in another kind of model, call each layer's dequantize()"
        )
    dequantize_layers(inner, inner.dtype)
    return model


def check_model(model: Any) -> None:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"quantize: expected model to be a transformers PreTrainedModel, got "
            f"{type(model).__name__}; quantize before wrapping a model or adding adapters, "
            "or call Int8Linear.from_float on the layers of another kind of model"
        )
    if adapted := [name for name, module in model.named_modules() if hasattr(module, "base_layer")]:
        raise TypeError(
            f"quantize: {adapted[0]} of this {type(model).__name__} has an adapter; "
            "merge the adapters first, or add them after quantizing"
        )
    settings = getattr(model.config, "quantization_config", None)
    if (
        settings is not None
        and (method := dict(settings).get("quant_method")) not in METHODS.values()
    ):
        raise TypeError(
            f"quantize: this {type(model).__name__} is already quantized by {method}; "
            "start from the float checkpoint"
        )
