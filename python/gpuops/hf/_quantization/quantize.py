"""Replaces a model's linear layers with quantized ones, and those with float ones again."""

from collections.abc import Iterable
from typing import Any, TypeVar

from torch.nn import Module
from transformers import PreTrainedModel

from gpuops.hf._quantization.config import METHODS, QuantizationConfig, method_of
from gpuops.hf._quantization.layer_choice import choose_experts, choose_layers
from gpuops.hf._quantization.swap_layers import dequantize_layers, quantize_layers, record_in_config

Model = TypeVar("Model", bound=Module)


def quantize(
    model: Model,
    *,
    bits: int = 8,
    group_size: int = 32,
    skip: Iterable[str] | None = None,
    rotate: Iterable[str] | None = None,
) -> Model:
    """Quantizes the model's `Linear` and `Conv1D` layers and its experts, and returns it.

    A layer that cannot be quantized stays float, and `explain` says why. If it raises, the model is
    unchanged. A name in `skip` or `rotate`, such as "down_proj" or
    "layers.0", matches every layer that has it between the dots of its full name. "lm_head" is the
    output embeddings, whatever the model calls them.

    Args:
        model: A transformers model, not yet wrapped or given adapters.
        bits: 8 makes the layers `Int8Linear`, and 4 makes all but the task heads `Int4Linear`.
        group_size: With 4 bits, the number of weights that share a scale.
        skip: The layers to leave as they are. By default the task heads: all that lies outside the
            base model, and poolers.
        rotate: With 8 bits, the layers that rotate their input against outliers, as in
            `Int8Linear.from_float`. By default all whose width allows it, except attention's in
            GPT-2 and Llama.
    """
    config = QuantizationConfig(bits=bits, group_size=group_size, skip=skip, rotate=rotate)
    check_model(model)
    quantizer = getattr(model, "hf_quantizer", None) if is_expanded(model) else None
    quantize_layers(model, choose_layers(model, config), choose_experts(model, config))
    if quantizer is not None:
        quantizer.remove_quantization_config(model)
        record_in_config(model)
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
    if (method := method_of(model)) not in (None, *METHODS.values()) and not is_expanded(model):
        raise TypeError(
            f"quantize: this {type(model).__name__} is already quantized by {method}; "
            "start from the float checkpoint"
        )


def is_expanded(model: Any) -> bool:
    """transformers may leave a GGUF file's settings on a model whose weights it has made float."""
    quantizer = getattr(model, "hf_quantizer", None)
    return method_of(model) == "gguf" and not getattr(quantizer, "packed_modules", None)
