"""Lets PEFT merge adapters into quantized layers, which become float ones for that.

They are not quantized again. A weight lies exactly on a level, and an adapter moves it by far less
than a step, so rounding the sum would mostly give the weight back and lose the adapter.
"""

from functools import partial
from typing import Any

from transformers import PreTrainedModel

from gpuops._patches import wrap
from gpuops.hf._loading.gguf_adapter import ORIGIN
from gpuops.hf._quantization.swap_layers import (
    dequantize_layers,
    dequantized,
    has_foreign_formats,
    record_in_config,
    restore_conv1d,
)
from gpuops.nn._quantized.layer import QuantizedLinear
from gpuops.nn._quantized.matrix import PackedMatrix

# Where an adapter keeps its quantized layer while it is merged. That is no submodule of it.
SET_ASIDE = "_gpuops_quantized_layer"


def make_bases_float(model: Any) -> None:
    dtype = next(each.dtype for each in model.parameters() if each.is_floating_point())
    for name, adapter in list(model.named_modules()):
        base = adapter._modules.get("base_layer")
        if isinstance(base, QuantizedLinear):
            adapter.base_layer = dequantized(model, f"{name}.base_layer", dtype)
            vars(adapter)[SET_ASIDE] = base


def restore_unmerged_bases(model: Any) -> None:
    for adapter in list(model.modules()):
        if SET_ASIDE in vars(adapter) and not adapter.merged:
            adapter.base_layer = vars(adapter).pop(SET_ASIDE).to(adapter.base_layer.weight.device)


@wrap("peft.tuners.tuners_utils:BaseTuner.merge_adapter")
def with_float_bases(stock: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        make_bases_float(tuner.model)
        return stock(tuner, *args, **kwargs)
    finally:
        restore_unmerged_bases(tuner.model)


def is_or_was_quantized(module: Any) -> bool:
    return isinstance(module, PackedMatrix) or "_was_conv1d" in vars(module)


@wrap("peft.tuners.tuners_utils:BaseTuner._unload_and_optionally_merge")
def unload(stock: Any, tuner: Any, merge: bool = True, *args: Any, **kwargs: Any) -> Any:
    if merge:  # a later adapter would not fit the GGUF file
        vars(tuner.model).pop(ORIGIN, None)
    if not any(map(is_or_was_quantized, tuner.model.modules())):
        return stock(tuner, merge, *args, **kwargs)
    model = (partial(with_float_bases, stock) if merge else stock)(tuner, merge, *args, **kwargs)
    if merge and has_foreign_formats(model):  # no checkpoint could hold the two kinds together
        dequantize_layers(model, model.dtype)
    restore_conv1d(model)
    if isinstance(model, PreTrainedModel):
        record_in_config(model)
    return model


@wrap("peft.tuners.tuners_utils:BaseTuner.unmerge_adapter")
def unmerge(stock: Any, tuner: Any) -> None:
    stock(tuner)
    restore_unmerged_bases(tuner.model)
