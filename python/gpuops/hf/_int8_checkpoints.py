"""Puts int8 layers into a model so that `save_pretrained` and `from_pretrained` keep them."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from gpuops.hf._config import unshare_config
from gpuops.hf._int8_model_methods import note_ties
from gpuops.nn import Int8Linear

METHOD = "gpuops_int8"


def install_layers(model: Any, layers: Mapping[str, Int8Linear]) -> None:
    """Also unties them: `tie_weights` would put a float weight in place of the tiles."""
    for prefix, part in model.named_modules():
        if isinstance(part, PreTrainedModel):
            own_ties = part.get_expanded_tied_weights_keys()
            part._tied_weights_keys = ties_outside(layers, prefix, own_ties)
            part.all_tied_weights_keys = ties_outside(layers, prefix, part.all_tied_weights_keys)
    for name, layer in layers.items():
        vars(layer)["_is_hf_initialized"] = True  # or init_weights would try to fill the tiles
        model.set_submodule(name, layer)


def ties_outside(
    layers: Mapping[str, Int8Linear], prefix: str, ties: dict[str, str]
) -> dict[str, str]:
    def is_replaced(key: str) -> bool:
        return f"{prefix}.{key}".lstrip(".").rpartition(".")[0] in layers

    return {
        target: source
        for target, source in ties.items()
        if not is_replaced(target) and not is_replaced(source)
    }


def record_in_config(model: Any) -> None:
    """Lists the int8 layers in a copy of the config, which other models may share."""
    unshare_config(model)
    layers = [
        without_base_prefix(model, name)
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Int8Linear)
    ]
    model.config.quantization_config = {"quant_method": METHOD, "layers": layers}


def without_base_prefix(model: Any, name: str) -> str:
    """So that a checkpoint loads into the same backbone under another head, or under none."""
    return name.removeprefix(f"{model.base_model_prefix}.")


@register_quantization_config(METHOD)
class Int8Config(QuantizationConfigMixin):
    def __init__(self, layers: list[str], quant_method: Any = METHOD) -> None:
        self.quant_method = quant_method
        self.layers = layers


@register_quantizer(METHOD)
class Int8Loader(HfQuantizer):
    """Lives for one `from_pretrained`, and leaves the model as `quantize` would."""

    requires_calibration = True  # transformers' word for "loads quantized checkpoints only"
    quantization_config: Int8Config

    def preprocess_model(self, model: Any, dtype: Any = None, **kwargs: Any) -> None:
        listed = set(self.quantization_config.layers)
        empty_layers = {
            name: empty_like(module)
            for name, module in model.named_modules(remove_duplicate=False)
            if isinstance(module, torch.nn.Linear | Conv1D)
            and without_base_prefix(model, name) in listed
        }
        ties = model.all_tied_weights_keys
        for name, layer in empty_layers.items():
            tied = [field for field in ("weight", "bias") if f"{name}.{field}" in ties]
            note_ties(layer, tied)
        install_layers(model, empty_layers)

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        """Leaves the check of these shapes to the layer, whose error names the tensor."""
        return isinstance(model.get_submodule(param_name.rpartition(".")[0]), Int8Linear)

    def postprocess_model(self, model: Any, **kwargs: Any) -> None:
        # transformers has assigned the tensors unchecked, and filled missing ones with garbage.
        for name, layer in model.named_modules():
            if isinstance(layer, Int8Linear):
                check_and_settle(name, layer)
        del model.hf_quantizer
        record_in_config(model)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


def empty_like(layer: Any) -> Int8Linear:
    rows, columns = (layer.weight.t() if isinstance(layer, Conv1D) else layer.weight).shape
    return Int8Linear(columns, rows, layer.bias is not None, "meta", layer.weight.dtype)


def check_and_settle(name: str, layer: Int8Linear) -> None:
    state = layer.state_dict(keep_vars=True)
    if any(tensor.is_meta for tensor in state.values()):
        raise RuntimeError(f"gpuops: {name} is int8 and must stay resident, but it is offloaded")
    if missing := [key for key in state if not getattr(state[key], "_is_hf_initialized", False)]:
        raise RuntimeError(f"gpuops: the checkpoint has no {', '.join(missing)} for {name}")
    try:
        layer.load_state_dict(state, assign=True)
    except RuntimeError as error:
        raise RuntimeError(f"gpuops: cannot load {name}. {error}") from None
