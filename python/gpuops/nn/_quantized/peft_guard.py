"""Refuses PEFT's wrappers that would pass over a quantized layer's codes, or misread them."""

import functools
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from gpuops._after_import import after_import
from gpuops.nn._quantized.form import StoredForm
from gpuops.nn._quantized.guard import GuardedCodes, not_a_matrix, not_trainable

Refusal = Callable[[StoredForm, Module], RuntimeError]

# By module: the class, its method that is given the layer before any other module, and the error.
WRAPPERS: dict[str, tuple[str, str, Refusal]] = {
    "peft.utils.other": (
        "ModulesToSaveWrapper",
        "__init__",
        lambda form, layer: not_trainable(form, f"PEFT's modules_to_save, which includes {layer},"),
    ),
    "peft.tuners.lycoris_utils": (
        "LycorisLayer",
        "__init__",
        lambda form, _: not_a_matrix(form, "a LoHa or LoKr adapter"),
    ),
    "peft.tuners.lora.dora": (
        "DoraLinearLayer",
        "update_layer",
        lambda form, _: not_a_matrix(form, "a DoRA adapter"),
    ),
}


def refuse_quantized_layers(kind: str, name: str, refusal: Refusal, module: Any) -> None:
    method = getattr(getattr(module, kind), name)

    @functools.wraps(method)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = (each for each in (*args, *kwargs.values()) if isinstance(each, Module))
        for layer in next(given, Module()).modules():
            if isinstance(codes := getattr(layer, "weight", None), GuardedCodes):
                raise refusal(codes._form, layer)
        return method(self, *args, **kwargs)

    setattr(getattr(module, kind), name, checked)


for module_name, row in WRAPPERS.items():
    after_import(module_name, functools.partial(refuse_quantized_layers, *row))
