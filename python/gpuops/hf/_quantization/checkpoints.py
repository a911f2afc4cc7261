"""Lets `from_pretrained` load a quantized checkpoint, or quantize a float one as it loads."""

import warnings
from typing import Any

from torch import Tensor
from transformers.core_model_loading import ConversionOps
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer

from gpuops.hf._quantization.config import METHODS, QuantizationConfig, listed_layer
from gpuops.hf._quantization.experts import float_experts, install_experts, quantized_experts
from gpuops.hf._quantization.layer_choice import (
    FromFloat,
    choose_experts,
    choose_layers,
    linear_layers,
)
from gpuops.hf._quantization.swap_layers import (
    as_linear,
    dequantize_layers,
    install_layers,
    note_origin,
    packed_matrices,
    quantize_layers,
    record_in_config,
    without_base_prefix,
)
from gpuops.nn._quantized.layer import QuantizedLinear
from gpuops.nn._quantized.matrix import PackedMatrix


@register_quantizer(METHODS[8])
@register_quantizer(METHODS[4])
class Quantizer(HfQuantizer):
    """One lives for each `from_pretrained`, and leaves the model as `quantize` would."""

    is_trainable = is_compileable = True
    quantization_config: QuantizationConfig

    def preprocess_model(self, model: Any, dtype: Any = None, **kwargs: Any) -> None:
        config = self.quantization_config
        # The float layers that are still to be quantized.
        self.waiting = {} if self.pre_quantized else choose_layers(model, config)
        # A tied weight is needed in float until the end, and a checkpoint may leave it out.
        tied = {key for pair in model.all_tied_weights_keys.items() for key in pair}
        names = [name for name in self.waiting if not {f"{name}.weight", f"{name}.bias"} & tied]
        self.experts = {} if self.pre_quantized else choose_experts(model, config)
        self.at_once = {f"{name}.weight" for name in names} | set(self.experts)
        if self.pre_quantized:
            install_empty_experts(model, config)
            install_layers(model, empty_layers(model, config))
        self.shapes = float_shapes(model)

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        """For a quantized layer, this leaves the check of shapes to it, as its error says more."""
        layer = model.get_submodule(param_name.rpartition(".")[0])
        return param_name in self.at_once or (
            self.pre_quantized and isinstance(layer, PackedMatrix)
        )

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """device_map="auto" plans with this."""
        if param_name not in self.at_once:
            return param.element_size()
        maker = self.waiting.get(param_name.removesuffix(".weight"))
        return bytes_per_weight(self.quantization_config, maker)

    def get_quantize_ops(self) -> "QuantizeOnLoad":
        return QuantizeOnLoad(self)

    def postprocess_model(self, model: Any, **kwargs: Any) -> None:
        # transformers has assigned the tensors unchecked, and filled missing ones with garbage.
        for key, shape in float_shapes(model).items():
            if shape != self.shapes.get(key, shape):
                raise RuntimeError(
                    f"gpuops: expected {key} to be {self.shapes[key]}, got {shape}; the checkpoint "
                    "does not fit its config, so restore its files"
                )
        for name, layer in packed_matrices(model).items():
            if getattr(getattr(layer, "_hf_hook", None), "offload", False):
                raise offloaded(name)
        for name, layer in packed_matrices(model).items():
            check_and_settle(name, layer)
        for name in self.waiting:
            if model.get_submodule(name).weight.is_meta:
                raise offloaded(name)
        for key in self.experts:
            if model.get_parameter(key).is_meta:
                raise offloaded(key)
        quantize_layers(model, self.waiting, self.experts)
        del model.hf_quantizer
        record_in_config(model)

    def is_serializable(self) -> bool:
        return True

    def dequantize(self, model: Any, dtype: Any = None) -> Any:
        """The base class would take the config's dtype, which a cast does not change."""
        return self._dequantize(model, dtype or model.dtype)

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        dequantize_layers(model, dtype)
        return model


class QuantizeOnLoad(ConversionOps):
    """Swaps in a quantized layer as soon as its weight has been read, which is then dropped."""

    def __init__(self, loader: Quantizer) -> None:
        self.loader = loader

    def convert(self, input_dict: dict[str, Any], *patterns: Any, **given: Any) -> dict[str, Any]:
        for key in self.loader.at_once & input_dict.keys():
            name, value = key.removesuffix(".weight"), input_dict[key]
            weight = value[0] if isinstance(value, list) else value
            # transformers checks no shape that a quantizer has asked for.
            if weight.shape != (wanted := given["model"].get_parameter(key).shape):
                raise ValueError(f"expected {key} to be {list(wanted)}, got {list(weight.shape)}")
            if key in self.loader.experts:
                swap_in_experts(given["model"], key, weight, self.loader.experts.pop(key))
            else:
                swap_in(given["model"], name, weight, self.loader.waiting.pop(name))
            given["missing_keys"].discard(key)
        return {key: value for key, value in input_dict.items() if key not in self.loader.at_once}


def bytes_per_weight(config: QuantizationConfig, maker: Any) -> float:
    is_int4 = config.bits == 4 and (maker is None or "group_size" in maker.keywords)
    return 0.5 + 2 / config.group_size if is_int4 else 1.125


def planned_bytes(model: Any, config: QuantizationConfig) -> dict[str, int]:
    """For each parameter that would be quantized."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # loading gives them
        makers: dict[str, Any] = {
            f"{name}.weight": each for name, each in choose_layers(model, config).items()
        }
    return {
        key: int(model.get_parameter(key).numel() * bytes_per_weight(config, makers.get(key)))
        for key in (*makers, *choose_experts(model, config))
    }


def float_shapes(model: Any) -> dict[str, list[int]]:
    """Of all but the packed weights, which their layers check."""
    return {
        f"{name}.{field}".lstrip("."): list(tensor.shape)
        for name, module in model.named_modules()
        for field, tensor in (module._parameters | module._buffers).items()
        if tensor is not None and (field == "bias" or not isinstance(module, PackedMatrix))
    }


def swap_in(model: Any, name: str, weight: Tensor, from_float: FromFloat) -> None:
    empty = model.get_submodule(name)
    layer = from_float(as_linear(empty, weight, None))
    for tensor in layer.buffers():
        vars(tensor)["_is_hf_initialized"] = True
    layer.bias = empty.bias  # transformers has loaded it, or will
    note_origin(layer, empty, [])
    vars(layer)["_is_hf_initialized"] = True
    model.set_submodule(name, layer)


def swap_in_experts(model: Any, key: str, weights: Tensor, group_size: int) -> None:
    stack = quantized_experts(model.get_submodule(key.rpartition(".")[0]), weights, group_size)
    for tensor in () if weights.is_meta else stack.buffers():
        vars(tensor)["_is_hf_initialized"] = True
    install_experts(model, key, [stack])


def install_empty_experts(model: Any, config: QuantizationConfig) -> None:
    for key in float_experts(model):
        if (
            size := getattr(config, "experts", {}).get(without_base_prefix(model, key))
        ) is not None:
            swap_in_experts(model, key, model.get_parameter(key), size)


def empty_layers(model: Any, config: QuantizationConfig) -> dict[str, QuantizedLinear]:
    made: dict[str, QuantizedLinear] = {}
    for name, each in linear_layers(model).items():
        layer: Any = each
        rows, columns = (layer.weight.t() if isinstance(layer, Conv1D) else layer.weight).shape
        arguments = columns, rows, layer.bias is not None, "meta", layer.weight.dtype
        if (empty := listed_layer(config, without_base_prefix(model, name), *arguments)) is None:
            continue
        made[name] = empty
        tied = [key for key in ("weight", "bias") if f"{name}.{key}" in model.all_tied_weights_keys]
        note_origin(made[name], layer, tied)
    return made


def offloaded(name: str) -> RuntimeError:
    return RuntimeError(
        f"gpuops: {name} is quantized and must stay resident, but it is offloaded to the CPU or "
        "the disk; pass a device_map that holds the whole model"
    )


def check_and_settle(name: str, layer: PackedMatrix) -> None:
    state = layer.state_dict(keep_vars=True)
    if any(tensor.is_meta for tensor in state.values()):
        raise offloaded(name)
    if missing := [key for key in state if not getattr(state[key], "_is_hf_initialized", False)]:
        raise RuntimeError(
            f"gpuops: the checkpoint has no {', '.join(missing)} for {name}; "
            "restore its files, or quantize the float model again"
        )
    try:
        layer.load_state_dict(state, assign=True)
    except RuntimeError as error:
        raise RuntimeError(f"gpuops: cannot load {name}. {error}") from None
