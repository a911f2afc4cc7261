"""Teaches `PreTrainedModel` about quantized layers. Other models see no change.

transformers has no hook for these methods. They are wrapped on the class, because a wrapper on the
instance would keep the model alive in a cycle, and would be named in its pickles.
"""

import functools
import sys
from typing import Any

from transformers import PreTrainedModel

from gpuops.hf._quantization.swap_layers import dequantize_layers, quantized_layers
from gpuops.nn._quantized.layer import QuantizedLinear

count_float_parameters = PreTrainedModel.num_parameters
resize_float_embeddings = PreTrainedModel.resize_token_embeddings
dequantize_others = PreTrainedModel.dequantize


@functools.wraps(count_float_parameters)
def num_parameters(self: Any, only_trainable: bool = False, *args: Any, **kwargs: Any) -> int:
    count = count_float_parameters(self, only_trainable, *args, **kwargs)
    if only_trainable:
        return count
    for layer in self.modules():
        if isinstance(layer, QuantizedLinear):
            tied = getattr(layer, "_tied_in_float", ())
            count += 0 if "weight" in tied else layer.out_features * layer.in_features
            count -= layer.out_features if "bias" in tied else 0
    return count


@functools.wraps(resize_float_embeddings)
def resize_token_embeddings(
    self: Any,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    head = self.get_output_embeddings()
    parts = () if head is None else head.modules()  # an adapter may wrap it
    for layer in (part for part in parts if isinstance(part, QuantizedLinear)):
        multiple = pad_to_multiple_of or 1
        wanted = layer.out_features if new_num_tokens is None else new_num_tokens
        if -(-wanted // multiple) * multiple != layer.out_features:
            raise RuntimeError(
                f"resize_token_embeddings: the head of this {type(self).__name__} is an "
                f"{type(layer).__name__}, which cannot be resized; resize before quantizing, or "
                "keep 'lm_head' in skip"
            )
        new_num_tokens = pad_to_multiple_of = None
    return resize_float_embeddings(self, new_num_tokens, pad_to_multiple_of, *args, **kwargs)


@functools.wraps(dequantize_others)
def dequantize(self: Any, dtype: Any = None) -> Any:
    if not quantized_layers(self):
        return dequantize_others(self, dtype)
    dequantize_layers(self, dtype or self.dtype)
    return self


class QuantizedForPreparation:
    """PEFT's `prepare_model_for_kbit_training` knows a quantized model only by bitsandbytes' flag.

    Every other reader of the flag would take the layers for bitsandbytes' own. The function cannot
    be wrapped instead, since scripts import it by name, perhaps before gpuops.
    """

    def __get__(self, model: Any, _: type | None = None) -> bool:
        is_asked = sys._getframe(1).f_code.co_name == "prepare_model_for_kbit_training"
        if is_asked and quantized_layers(model):
            return True
        raise AttributeError("is_loaded_in_8bit")


PreTrainedModel.is_loaded_in_8bit = QuantizedForPreparation()  # type: ignore[attr-defined]
PreTrainedModel.dequantize = dequantize  # type: ignore[method-assign]
PreTrainedModel.num_parameters = num_parameters  # type: ignore[method-assign]
PreTrainedModel.resize_token_embeddings = resize_token_embeddings  # type: ignore[method-assign]
