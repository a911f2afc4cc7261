"""Runs linear layers that share an input as one op, each with its LoRA adapter in its product.

Every call looks at the layers as they are then. One that is anything but plain runs by itself.
"""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpuops._native import ops
from gpuops.hf._stock_code import is_watched
from gpuops.hf._subclass import stock_class
from gpuops.nn import Int4Linear
from gpuops.nn._quantized.foreign import PackedLinear, may_quantize_input
from gpuops.nn._quantized.layer import FLOATS, QuantizedLinear

# Up to here a layer's time is that of reading its weight, and only an adapter gains.
FEW_ROWS = 16
# So narrow a layer sums in another order by itself, and a new adapter should change no bit.
FEW_COLUMNS = 8
NO_ADAPTER: list[Tensor] = []


class Adapter(NamedTuple):
    matrices: list[Tensor]
    scale: float
    dropout: nn.Module | None


class Part(NamedTuple):
    """With no `weight`, the `base` layer runs first, and the adapter's product adds to that."""

    base: Any
    weight: list[Tensor]
    format_name: str
    adapter: Adapter | None


def is_lora(layer: nn.Module) -> bool:
    return stock_class(layer) is getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", None)


def is_plain(tensor: Any, x: Tensor) -> bool:
    is_bare = type(tensor) is nn.Parameter or type(tensor) is Tensor
    return is_bare and tensor.device == x.device and tensor.dtype in FLOATS


def dtype_for(x: Any) -> torch.dtype | None:
    """That of the products, if they can be joined."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or x.device.type != "vulkan":
        return None
    if x.dtype not in FLOATS or x.dim() < 2 or x.is_nested or x.numel() == 0:
        return None
    # Whatever records or transforms ops should see torch's own.
    if torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        return None
    if torch.jit.is_tracing() or torch.autograd.forward_ad._current_level >= 0:
        return None
    return torch.get_autocast_dtype("vulkan") if torch.is_autocast_enabled("vulkan") else x.dtype


def adapter_of(layer: Any, x: Tensor) -> Adapter | None:
    """If PEFT would add one plain adapter to the base layer's result."""
    parts = layer._modules
    active = [name for name in layer.active_adapters if name in parts["lora_A"]]
    if layer.disable_adapters or layer.merged or len(active) != 1:
        return None
    [name] = active
    down, up, dropout = parts["lora_A"][name], parts["lora_B"][name], parts["lora_dropout"][name]
    is_usual = type(down) is type(up) is nn.Linear and type(dropout) in (nn.Identity, nn.Dropout)
    if name in layer.lora_variant or not is_usual or any(map(is_watched, (down, up, dropout))):
        return None
    matrices, scale = [down.weight, up.weight], layer.scaling[name]
    if down.bias is not None or up.bias is not None or not isinstance(scale, int | float):
        return None
    if not all(is_plain(each, x) for each in matrices) or down.in_features != x.size(-1):
        return None
    # Without a loss scale, the gradients between the two matrices would underflow.
    is_wider = x.dtype == torch.float16 != down.weight.dtype
    if is_wider and not torch.is_autocast_enabled("vulkan"):
        return None
    drops = type(dropout) is nn.Dropout and dropout.training and dropout.p > 0
    return Adapter(matrices, scale, dropout if drops else None)


def weight_of(layer: Any, x: Tensor) -> tuple[list[Tensor], str]:
    """No tensors, unless the layer does no more than multiply `x` by them and add its bias."""
    kind = type(layer)
    if kind not in (nn.Linear, Int4Linear, PackedLinear) or is_watched(layer):
        return [], ""
    if layer.in_features != x.size(-1) or not (layer.bias is None or is_plain(layer.bias, x)):
        return [], ""
    if kind is nn.Linear:
        weight = layer.weight
        fits = is_plain(weight, x) and weight.numel() > 0
        fits = fits and (weight.dtype == x.dtype or torch.is_autocast_enabled("vulkan"))
        return [weight] if fits else [], ""
    layer._check_tensors()
    fields = layer._packed()
    fits = layer._buffers.get("input_order") is None and fields[0].device == x.device
    return (fields, layer._format_name) if fits else ([], "")


def part_of(layer: Any, x: Tensor) -> Part | None:
    if not is_lora(layer):
        weight, format_name = weight_of(layer, x)
        return Part(layer, weight, format_name, None) if weight else None
    if layer.out_features <= FEW_COLUMNS or (adapter := adapter_of(layer, x)) is None:
        return None
    base = layer._modules["base_layer"]
    weight, format_name = weight_of(base, x)
    # Another library's layer may give any dtype.
    is_known = weight or (isinstance(base, QuantizedLinear) and not is_watched(base))
    return Part(base, weight, format_name, adapter) if is_known else None


def parts_of(layers: list[Any], x: Any) -> list[Part] | None:
    """If joining the layers gains anything, and nothing would notice that they are not called."""
    if dtype_for(x) is None:
        return None
    has_lora = any(map(is_lora, layers))
    if not has_lora and x.numel() <= FEW_ROWS * x.size(-1):
        return None
    parts = []
    for layer in layers:
        if (is_lora(layer) and is_watched(layer)) or (part := part_of(layer, x)) is None:
            return None
        parts.append(part)
    return parts


def project(parts: list[Part], x: Tensor, gate: str | None = None) -> list[Tensor]:
    """With a `gate`, which has no derivative, gives the gated product of two results."""
    given, x = x, x.to(dtype_for(x))
    tensors: list[Tensor] = []
    counts: list[int] = []
    for base, weight, _, adapter in parts:
        addend = base.bias if weight else base(given)
        own = NO_ADAPTER if adapter is None else adapter.matrices
        if adapter is not None and adapter.dropout is not None:
            own = [*own, adapter.dropout(x)]
        tensors += [*weight, *own] if addend is None else [*weight, addend, *own]
        counts += len(weight), int(addend is not None), len(own)
    return ops._joined_linear.default(
        x,
        tensors,
        [part.format_name for part in parts],
        counts,
        [1.0 if part.adapter is None else part.adapter.scale for part in parts],
        gate,
        may_quantize_input(parts[0].base, x),
    )


def can_gate(parts: list[Part], x: Tensor) -> bool:
    """A few rows are quicker if both weights are read side by side."""
    gate, up = parts
    if torch.is_grad_enabled() or x.numel() <= FEW_ROWS * x.size(-1):
        return False
    return (
        bool(up.weight) and up.base.bias is None and gate.base.out_features == up.base.out_features
    )
