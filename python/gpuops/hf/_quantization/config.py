"""How a model is to be quantized, or how a checkpoint was."""

from collections.abc import Iterable
from typing import Any

from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from gpuops.nn import Int4Linear, Int8Linear
from gpuops.nn._formats.int4 import check_group_size
from gpuops.nn._quantized.layer import QuantizedLinear

# A release that lacks 4-bit layers does not know the second, and so refuses the checkpoint.
METHODS = {8: "gpuops_int8", 4: "gpuops_int4"}
# Of a model that `load` has read in another library's format. No checkpoint has it.
FOREIGN = "gpuops_packed"


@register_quantization_config(METHODS[8])
@register_quantization_config(METHODS[4])
class QuantizationConfig(QuantizationConfigMixin):
    """For `from_pretrained(quantization_config=...)`, which then quantizes each layer as it loads.

    The arguments are those of `quantize`.
    """

    # Only a checkpoint's config has these: the int8 layers, and each 4-bit layer's group size.
    layers: list[str]
    int4_layers: dict[str, int]
    experts: dict[str, int]  # each parameter's group size, or 0 for int8

    def __init__(
        self,
        *,
        bits: int = 8,
        group_size: int = 32,
        skip: Iterable[str] | None = None,
        rotate: Iterable[str] | None = None,
    ) -> None:
        if bits not in METHODS:
            raise ValueError(f"quantize: expected bits to be 4 or 8, got {bits!r}")
        check_group_size("quantize", group_size)
        self.quant_method: Any = METHODS[bits]
        self.bits = bits
        self.group_size = group_size
        self.skip = as_names(skip)
        self.rotate = as_names(rotate)
        if bits == 8 and group_size != 32:
            raise ValueError("quantize: group_size needs bits=4; an int8 row has one scale")
        if bits == 4 and self.rotate:
            raise ValueError("quantize: rotate needs bits=8; 4-bit layers round no activations")

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        """transformers calls this with a checkpoint's `quantization_config`, or `to_dict()`'s."""
        settings = dict(config_dict)
        settings.setdefault("bits", 4 if settings.pop("quant_method", "") == METHODS[4] else 8)
        stored = {
            key: settings.pop(key)
            for key in ("layers", "int4_layers", "experts")
            if key in settings
        }
        config = cls(**settings)
        vars(config).update(stored)
        return (config, kwargs) if return_unused_kwargs else config


def listed_layer(config: QuantizationConfig, name: str, *arguments: Any) -> QuantizedLinear | None:
    """An empty layer of the kind that a checkpoint lists `name` as, if it does."""
    if name in getattr(config, "int4_layers", {}):
        return Int4Linear(*arguments, group_size=config.int4_layers[name])
    return Int8Linear(*arguments) if name in config.layers else None


def listing(layers: dict[str, QuantizedLinear], experts: dict[str, int]) -> dict[str, Any]:
    """The `quantization_config` of a checkpoint that has these layers."""
    int4 = {name: each.group_size for name, each in layers.items() if isinstance(each, Int4Linear)}
    int8 = [name for name in layers if name not in int4]
    settings = {"quant_method": METHODS[4 if int4 or any(experts.values()) else 8], "layers": int8}
    rarer = {"int4_layers": int4, "experts": experts}
    return settings | {name: each for name, each in rarer.items() if each}


def method_of(model: Any) -> str | None:
    """The name of the method that the model's config says it was quantized by."""
    settings = getattr(getattr(model, "config", None), "quantization_config", None)
    return None if settings is None else dict(settings).get("quant_method", "another method")


def as_names(names: Iterable[str] | None) -> tuple[str, ...] | None:
    if names is None:
        return None
    return (names,) if isinstance(names, str) else tuple(names)
