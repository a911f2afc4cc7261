"""Teaches `PreTrainedModel` and the Trainer about quantized layers.

The patches are on the class, because one on the instance would keep the model alive in a cycle, and
would be named in its pickles.
"""

import sys
from types import SimpleNamespace
from typing import Any

from gpuops._patches import add, wrap
from gpuops.hf._quantization.checkpoints import Quantizer
from gpuops.hf._quantization.config import FOREIGN, METHODS, QuantizationConfig, method_of
from gpuops.hf._quantization.experts import packed_experts
from gpuops.hf._subclass import modules_in
from gpuops.nn._quantized.layer import QuantizedLinear
from gpuops.nn._quantized.matrix import PackedMatrix


@wrap("transformers:PreTrainedModel.num_parameters")
def num_parameters(
    stock: Any, self: Any, only_trainable: bool = False, *args: Any, **kwargs: Any
) -> int:
    count = stock(self, only_trainable, *args, **kwargs)
    if only_trainable:
        return count
    for layer in self.modules():
        if isinstance(layer, PackedMatrix):
            tied = getattr(layer, "_tied_in_float", ())
            count += 0 if "weight" in tied else layer.out_features * layer.in_features
            count -= layer.out_features if "bias" in tied else 0
    return count


@wrap("transformers:PreTrainedModel.resize_token_embeddings")
def resize_token_embeddings(
    stock: Any,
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
                f"resize_token_embeddings: the head of this {type(self).__name__} is a "
                f"quantized {type(layer).__name__}, which cannot be resized; resize before "
                "quantizing, or keep 'lm_head' in skip"
            )
        new_num_tokens = pad_to_multiple_of = None
    return stock(self, new_num_tokens, pad_to_multiple_of, *args, **kwargs)


@wrap("transformers.trainer:validate_quantization_for_training")
def refuse_to_train_without_adapters(stock: Any, model: Any) -> None:
    is_bare = method_of(model) in (*METHODS.values(), FOREIGN) and not hasattr(model, "peft_config")
    stock(SimpleNamespace(is_quantized=True) if is_bare else model)


@wrap(
    "peft.utils.transformers_weight_conversion:convert_peft_config_for_transformers", optional=True
)
def refuse_adapters_on_packed_experts(stock: Any, config: Any, model: Any, **kwargs: Any) -> None:
    """PEFT turns `gate_proj` and its kin into parameters here, before it changes the model."""
    takes_what_it_can = getattr(config, "target_modules", None) == "all-linear"
    given = set(getattr(config, "target_parameters", None) or ())
    stock(config, model, **kwargs)
    for target in list(getattr(config, "target_parameters", None) or ()):
        key = next((key for key in packed_experts(model) if f".{key}".endswith(f".{target}")), None)
        if key and takes_what_it_can and target not in given:
            config.target_parameters.remove(target)
        elif key:
            raise ValueError(
                f"gpuops: {key} is packed, and takes no adapter. Leave gate_proj, up_proj and "
                "down_proj out of the adapter's targets, or quantize with 'experts' in skip"
            )


def has_quantized_layers(model: Any) -> bool:
    return model is not None and any(isinstance(m, PackedMatrix) for m in modules_in(model))


class ForeignQuantizer(Quantizer):
    def is_serializable(self) -> bool:
        raise ValueError(
            "save_pretrained: this model's weights are packed as hf.load read them, and cannot be "
            "written. Keep their files and save the adapters alone, or call hf.dequantize(model) "
            "or merge_and_unload() first"
        )


class QuantizerOfModel:
    def __get__(self, model: Any, _: type | None = None) -> Quantizer:
        if has_quantized_layers(model):
            return (ForeignQuantizer if method_of(model) == FOREIGN else Quantizer)(
                QuantizationConfig()
            )
        raise AttributeError("hf_quantizer")


class QuantizedForPreparation:
    """For PEFT's `prepare_model_for_kbit_training` alone.

    Every other reader of the flag would take the layers for bitsandbytes' own. The function cannot
    be wrapped instead, since scripts import it by name, perhaps before gpuops.
    """

    def __get__(self, model: Any, _: type | None = None) -> bool:
        is_asked = sys._getframe(1).f_code.co_name == "prepare_model_for_kbit_training"
        if is_asked and has_quantized_layers(model):
            return True
        raise AttributeError("is_loaded_in_8bit")


add("transformers:PreTrainedModel.hf_quantizer", QuantizerOfModel())
add("transformers:PreTrainedModel.is_loaded_in_8bit", QuantizedForPreparation())
