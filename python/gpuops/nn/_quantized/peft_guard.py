"""Refuses PEFT's wrappers that would pass over a quantized layer's codes, or misread them."""

from collections.abc import Callable
from typing import Any

from torch.nn import Module

from gpuops._patches import wrap
from gpuops.nn._formats.format import Format
from gpuops.nn._quantized.guard import GuardedCodes, not_a_matrix, not_trainable


def refuse_quantized_layers(method: str, refusal: Callable[[Format, Module], RuntimeError]) -> None:
    """The method is given the layer before any other module."""

    @wrap(method)
    def checked(stock: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        given = (each for each in (*args, *kwargs.values()) if isinstance(each, Module))
        for layer in next(given, Module()).modules():
            holder = vars(layer).get("table", layer)  # a tied embedding's is no submodule
            if isinstance(codes := getattr(holder, "weight", None), GuardedCodes):
                raise refusal(codes._form, layer)
        return stock(self, *args, **kwargs)


refuse_quantized_layers(
    "peft.utils.other:ModulesToSaveWrapper.__init__",
    lambda form, layer: not_trainable(form, f"PEFT's modules_to_save, which includes {layer},"),
)
refuse_quantized_layers(
    "peft.tuners.lycoris_utils:LycorisLayer.__init__",
    lambda form, _: not_a_matrix(form, "a LoHa or LoKr adapter"),
)
refuse_quantized_layers(
    "peft.tuners.lora.dora:DoraLinearLayer.update_layer",
    lambda form, _: not_a_matrix(form, "a DoRA adapter"),
)
